"""A nest of tensors as one vector, so that it is accumulated in one op and crosses devices in one message.

An embedding's gradient is a slice per token, and stays so until the update: that is far smaller than a large table.
"""

from typing import NamedTuple

import tensorflow as tf

from trainer.aliases import Nest


class Packed(NamedTuple):
    """All dense leaves as one vector, beside the embeddings' slices."""

    vector: tf.Tensor
    slices: list[tf.IndexedSlices]


class Packer:
    """Learns the layout from the nest that it packs."""

    def pack(self, nest: Nest) -> Packed:
        leaves = [leaf for leaf in tf.nest.flatten(nest) if leaf is not None]
        dense = [leaf for leaf in leaves if not isinstance(leaf, tf.IndexedSlices)]
        dtype = tf.float64 if any(leaf.dtype == tf.float64 for leaf in dense) else tf.float32
        vector = tf.concat([tf.cast(tf.reshape(leaf, [-1]), dtype) for leaf in dense], 0)
        sparse = [leaf for leaf in leaves if isinstance(leaf, tf.IndexedSlices)]
        self._tables = [tf.TensorSpec(tf.get_static_value(one.dense_shape), one.dtype) for one in sparse]
        self._layout = tf.nest.map_structure(lambda leaf: leaf if leaf is None else tf.type_spec_from_value(leaf), nest)
        self._vector = tf.TensorSpec(vector.shape, dtype)
        return Packed(vector, self.as_slices([(one.values, one.indices) for one in sparse]))

    def as_slices(self, pairs: list[tuple[tf.Tensor, tf.Tensor]]) -> list[tf.IndexedSlices]:
        """Of each table, from its values and indices."""
        return [
            tf.IndexedSlices(values, tf.cast(indices, tf.int64), tf.constant(table.shape.as_list()))
            for (values, indices), table in zip(pairs, self._tables, strict=True)
        ]

    def zeros(self, rows: int = 1) -> Packed:
        """A collective cannot gather slices from a replica that has none, hence the one row."""
        pairs = [
            (tf.zeros([rows, *table.shape[1:]], table.dtype), tf.zeros([rows], tf.int64)) for table in self._tables
        ]
        return Packed(tf.zeros(self._vector.shape, self._vector.dtype), self.as_slices(pairs))

    @property
    def knows_layout(self) -> bool:
        return hasattr(self, "_layout")

    def shaped(self, packed: Packed) -> Packed:
        """With its tables' shapes as constants, which they no longer are once they have left a function or a branch."""
        return Packed(packed.vector, self.as_slices([(one.values, one.indices) for one in packed.slices]))

    def unpack(self, packed: Packed) -> Nest:
        sizes = [spec.shape.num_elements() for spec in tf.nest.flatten(self._layout) if isinstance(spec, tf.TensorSpec)]
        pieces, slices = iter(tf.split(packed.vector, sizes)), iter(packed.slices)

        def restore(spec: tf.TypeSpec | None) -> Nest:
            if isinstance(spec, tf.TensorSpec):
                return tf.cast(tf.reshape(next(pieces), spec.shape), spec.dtype)
            return None if spec is None else next(slices)

        return tf.nest.map_structure(restore, self._layout)
