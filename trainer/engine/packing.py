"""A nest of tensors as one vector, so that it is accumulated in one op and crosses devices in one message.

An embedding's gradient is a slice per token, and stays so: that is far smaller than a large table, and Keras's
optimizers square and clip slice by slice, so adding them up first would give other weights than `Model.fit` does.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from trainer.compilation.compiler import variable_outside_trace


class Packed(NamedTuple):
    vector: tf.Tensor
    slices: list[tf.IndexedSlices]


class Packer:
    """Learns the layout from the nest that it packs."""

    def pack(self, nest: Any) -> Packed:
        leaves = [leaf for leaf in tf.nest.flatten(nest) if leaf is not None]
        dense = [leaf for leaf in leaves if not isinstance(leaf, tf.IndexedSlices)]
        dtype = tf.float64 if any(leaf.dtype == tf.float64 for leaf in dense) else tf.float32
        vector = tf.concat([tf.cast(tf.reshape(leaf, [-1]), dtype) for leaf in dense], 0)
        slices = [_slices(leaf.values, leaf.indices) for leaf in leaves if isinstance(leaf, tf.IndexedSlices)]
        self._layout = tf.nest.map_structure(lambda leaf: leaf if leaf is None else tf.type_spec_from_value(leaf), nest)
        self._vector = tf.TensorSpec(vector.shape, dtype)
        self._rows = [tf.TensorSpec(one.values.shape[1:], one.dtype) for one in slices]
        return Packed(vector, slices)

    def zeros(self, rows: int = 1) -> Packed:
        """A collective cannot gather slices from a replica that has none, hence the one row."""
        slices = [_slices(tf.zeros([rows, *row.shape], row.dtype), tf.zeros([rows], tf.int64)) for row in self._rows]
        return Packed(tf.zeros(self._vector.shape, self._vector.dtype), slices)

    def unpack(self, packed: Packed) -> Any:
        sizes = [spec.shape.num_elements() for spec in tf.nest.flatten(self._layout) if isinstance(spec, tf.TensorSpec)]
        pieces, slices = iter(tf.split(packed.vector, sizes)), iter(packed.slices)

        def restore(spec: Any) -> Any:
            if isinstance(spec, tf.TensorSpec):
                return tf.cast(tf.reshape(next(pieces), spec.shape), spec.dtype)
            return None if spec is None else next(slices)

        return tf.nest.map_structure(restore, self._layout)


def _slices(values: tf.Tensor, indices: tf.Tensor) -> tf.IndexedSlices:
    return tf.IndexedSlices(values, tf.cast(indices, tf.int64))


class Accumulator:
    """One replica's sum over the micro-batches of an update."""

    def __init__(self, packer: Packer, device: str) -> None:
        def growing(tensor: tf.Tensor) -> tf.Variable:
            return variable_outside_trace(tensor, shape=[None, *tensor.shape[1:]])

        self._packer = packer
        with tf.init_scope(), tf.device(device):
            zeros = packer.zeros(rows=0)
            self._vector = variable_outside_trace(zeros.vector)
            self._slices = [(growing(one.values), growing(one.indices)) for one in zeros.slices]

    def add(self, packed: Packed) -> None:
        self._vector.assign_add(packed.vector)
        for (values, indices), more in zip(self._slices, packed.slices, strict=True):
            values.assign(tf.concat([values, more.values], 0))
            indices.assign(tf.concat([indices, more.indices], 0))

    def take(self) -> Packed:
        slices = [_slices(values.read_value(), indices.read_value()) for values, indices in self._slices]
        total = Packed(self._vector.read_value(), slices)
        zeros = self._packer.zeros(rows=0)
        self._vector.assign(zeros.vector)
        for (values, indices), none in zip(self._slices, zeros.slices, strict=True):
            values.assign(none.values)
            indices.assign(none.indices)
        return total
