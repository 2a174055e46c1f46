"""A nest of tensors as one vector, so that it is accumulated in one op and crosses devices in one message."""

from typing import Any

import tensorflow as tf


class Packer:
    """Learns the layout from the first nest that it packs."""

    def __init__(self) -> None:
        self._layout: Any = None
        self.spec = tf.TensorSpec([0])

    def pack(self, nest: Any) -> tf.Tensor:
        nest = tf.nest.map_structure(lambda leaf: leaf if leaf is None else tf.convert_to_tensor(leaf), nest)
        leaves = [leaf for leaf in tf.nest.flatten(nest) if leaf is not None]
        self._layout = tf.nest.map_structure(lambda leaf: leaf if leaf is None else _spec(leaf), nest)
        dtype = tf.float64 if any(leaf.dtype == tf.float64 for leaf in leaves) else tf.float32
        packed = tf.concat([tf.cast(tf.reshape(leaf, [-1]), dtype) for leaf in leaves], 0)
        self.spec = _spec(packed)
        return packed

    def unpack(self, packed: tf.Tensor) -> Any:
        sizes = [spec.shape.num_elements() for spec in tf.nest.flatten(self._layout) if spec is not None]
        pieces = iter(tf.split(packed, sizes))

        def restore(spec: tf.TensorSpec | None) -> tf.Tensor | None:
            return None if spec is None else tf.cast(tf.reshape(next(pieces), spec.shape), spec.dtype)

        return tf.nest.map_structure(restore, self._layout)


def _spec(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(tensor.shape, tensor.dtype)
