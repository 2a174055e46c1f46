"""A loop over chunks of rows, for work whose intermediate results are too large to hold at once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from trainer.aliases import Rows


class Chunk(NamedTuple):
    """XLA needs chunks of one size, so the last is filled up with repeats of the last row."""

    places: tf.Tensor
    is_real: tf.Tensor


def ceil_div(count: Rows, size: Rows) -> Rows:
    return (count + size - 1) // size


def at_least_one(count: Rows) -> Rows:
    return max(count, 1) if isinstance(count, int) else tf.maximum(count, 1)


def over_chunks(
    turn: Callable[[Chunk], tuple],
    rows: Rows,
    most_rows: int,
    dtypes: Sequence[tf.DType],
    sums_like: Sequence[tf.Tensor] = (),
    axis: int = 0,
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """`turn` gives results of these `dtypes` by row along `axis`, which are joined, and terms, which are summed."""
    count = at_least_one(ceil_div(rows, most_rows))
    size = ceil_div(rows, count)
    # Beside a GPU, TensorFlow does its int32 arithmetic on the host.
    stride, end, first = tf.cast(size, tf.int64), tf.cast(rows, tf.int64), tf.range(size, dtype=tf.int64)

    def body(index: tf.Tensor, lists: list[tf.TensorArray], sums: list[tf.Tensor]) -> tuple:
        places = first + tf.cast(index, tf.int64) * stride
        by_row, terms = turn(Chunk(tf.minimum(places, end - 1), places < end))
        lists = [own.write(index, keras.ops.moveaxis(one, axis, 0)) for own, one in zip(lists, by_row, strict=True)]
        pairs = zip(sums, terms, strict=True)
        return (
            index + 1,
            lists,
            [tf.ensure_shape(total + tf.cast(term, total.dtype), total.shape) for total, term in pairs],
        )

    def joined(chunks: tf.TensorArray) -> tf.Tensor:
        stacked = chunks.stack()
        flat = tf.reshape(stacked, [count * size, *keras.ops.shape(stacked)[2:]])
        return keras.ops.moveaxis(flat[:rows], 0, axis)

    # Sums of 16 bits would lose the later terms.
    zeros = [tf.zeros(keras.ops.shape(one), tf.float32 if one.dtype.size == 2 else one.dtype) for one in sums_like]
    start = (0, [tf.TensorArray(dtype, count) for dtype in dtypes], zeros)
    _, lists, sums = tf.while_loop(
        lambda index, *_: index < count, body, start, parallel_iterations=1, maximum_iterations=count
    )
    return list(map(joined, lists)), [tf.cast(total, one.dtype) for total, one in zip(sums, sums_like, strict=True)]
