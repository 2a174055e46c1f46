"""Random draws that are the same under every plan: those of TensorFlow's own kernels.

XLA starts from the same Philox bits, but makes other numbers of them. On a CPU it also computes them a word at a time,
which takes longer than the rest of a transformer's step.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import tensorflow as tf

from trainer.aliases import Rows
from trainer.internals import tf_private
from trainer.internals.patching import patched
from trainer.kernels.philox import KEY_STEPS, MULTIPLIERS, ROUNDS

MANTISSA_BITS = {tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}
# For each op, the types in which XLA is made to draw what a graph does. None stands for all.
SAME_UNDER_XLA: dict[str, tuple[tf.DType, ...] | None] = {
    "StatelessRandomUniformV2": tuple(MANTISSA_BITS),
    "StatelessRandomNormalV2": tuple(MANTISSA_BITS),
    "StatelessRandomUniformIntV2": (tf.int32,),
    "StatelessRandomUniformFullIntV2": (tf.int32, tf.uint32),
    "StatelessRandomGetKeyCounter": None,
}


class Window(NamedTuple):
    """Some rows of a replica's batch."""

    first_row: Rows
    rows: Rows


micro_batch = ContextVar[Window | None]("micro_batch", default=None)  # that is being traced


def dropout_mask(shape: Sequence[Rows], seed: tf.Tensor, kept: Callable[..., tf.Tensor]) -> tf.Tensor:
    """From `kept(key, counter, count)`, which is flat. A micro-batch gets its own rows of the whole batch's mask."""
    key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
    size = math.prod(one if isinstance(one, int) else tf.cast(one, tf.int64) for one in shape)
    if (window := micro_batch.get()) is None:
        return tf.reshape(kept(key, counter, size), shape)
    # Each count of the generator gives four draws.
    before = size // tf.maximum(tf.cast(window.rows, tf.int64), 1) * tf.cast(window.first_row, tf.int64)
    later = tf.bitcast(tf.bitcast(counter, tf.int64) + tf.stack([before // 4, tf.zeros_like(before)]), tf.uint64)
    return tf.reshape(tf.slice(kept(key, later, size + 3), [before % 4], tf.cast([size], tf.int64)), shape)


def _halves(wide: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.cast(wide, tf.uint32), tf.cast(tf.bitwise.right_shift(wide, tf.constant(32, tf.uint64)), tf.uint32)


def philox_lanes(key: tf.Tensor, counter: tf.Tensor, count: tf.Tensor) -> list[tf.Tensor]:
    """The first `count` words as four vectors, which XLA on a CPU vectorises. Word `4 * i + n` is `lanes[n][i]`."""
    key, counter = tf_private.xla_barrier(key), tf_private.xla_barrier(counter)
    calls = tf.cast(tf.range((tf.cast(count, tf.int64) + 3) // 4), tf.uint64)
    lanes, keys = [*_halves(counter[0] + calls), *_halves(counter[1])], _halves(key[0])
    multipliers = [tf.constant(one, tf.uint64) for one in MULTIPLIERS]
    key_steps = [tf.constant(one, tf.uint32) for one in KEY_STEPS]
    for _ in range(ROUNDS):
        first_low, first_high = _halves(tf.cast(lanes[0], tf.uint64) * multipliers[0])
        third_low, third_high = _halves(tf.cast(lanes[2], tf.uint64) * multipliers[1])
        lanes = [third_high ^ lanes[1] ^ keys[0], third_low, first_high ^ lanes[3] ^ keys[1], first_low]
        keys = (keys[0] + key_steps[0], keys[1] + key_steps[1])
    return lanes


def packed(lanes: list[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    """Side by side in one word. To interleave them as they are, XLA would run the rounds once for each lane."""
    bits = 8 * dtype.size // len(lanes)
    word = tf.cast(lanes[0], dtype)
    for place, lane in enumerate(lanes[1:], 1):
        word |= tf.bitwise.left_shift(tf.cast(lane, dtype), tf.constant(place * bits, dtype))
    return word


def uniform(words: tf.Tensor, dtype: tf.DType, in_float32: bool = False) -> tf.Tensor:
    """From 0 to 1, by the words' lowest bits."""
    bits = MANTISSA_BITS[tf.float32 if in_float32 else dtype]
    return tf.cast(tf.cast(tf.cast(words & (2**bits - 1), tf.int32), tf.float32) * 2.0**-bits, dtype)


@contextmanager
def like_a_graph(device: str, in_xla: bool, in_float32: bool) -> Iterator[None]:
    """With `in_float32`, a plan that lowers the precision rounds the draws that float32 would make."""
    ops = tf_private.stateless_random_ops
    stock_uniform, stock_normal = ops.stateless_random_uniform_v2, ops.stateless_random_normal_v2
    stock_integers = ops.stateless_random_uniform_int_v2

    def words(count: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, alg: tf.Tensor) -> tf.Tensor:
        if device != "CPU":
            return ops.stateless_random_uniform_full_int_v2([count], key, counter, alg, tf.uint32)
        lanes = philox_lanes(key, counter, count)
        pairs = [tf_private.xla_barrier(packed(pair, tf.uint64)) for pair in (lanes[:2], lanes[2:])]
        return tf.reshape(tf.bitcast(tf.stack(pairs, 1), tf.uint32), [-1])[:count]

    def is_ours(alg: tf.Tensor) -> bool:
        # A TPU has no graph to agree with, and only XLA has ThreeFry.
        return in_xla and device != "TPU" and tf.get_static_value(alg) != tf.random.Algorithm.THREEFRY.value

    def of_floats(stock: Callable, from_words: Callable) -> Callable:
        def draw(
            shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, alg: tf.Tensor, dtype: tf.DType, **_: object
        ) -> tf.Tensor:
            dtype = tf.as_dtype(dtype)
            if dtype in MANTISSA_BITS and is_ours(alg):
                count = tf.reduce_prod(tf.cast(shape, tf.int64))
                return tf.reshape(from_words(words(count + count % 2, key, counter, alg), dtype)[:count], shape)
            return tf.cast(
                stock(shape, key, counter, alg, tf.float32 if in_float32 and dtype.size == 2 else dtype), dtype
            )

        return draw

    def integers(
        shape: tf.Tensor,
        key: tf.Tensor,
        counter: tf.Tensor,
        alg: tf.Tensor,
        minval: tf.Tensor,
        maxval: tf.Tensor,
        **_: object,
    ) -> tf.Tensor:
        if not (tf.convert_to_tensor(minval).dtype == tf.int32 and is_ours(alg)):
            return stock_integers(shape, key, counter, alg, minval, maxval)
        drawn = tf.cast(words(tf.reduce_prod(tf.cast(shape, tf.int64)), key, counter, alg), tf.int64)
        low, high = tf.cast(minval, tf.int64), tf.cast(maxval, tf.int64)
        return tf.reshape(tf.cast(low + drawn % (high - low), tf.int32), shape)

    with patched(
        ops,
        stateless_random_uniform_v2=of_floats(stock_uniform, lambda words, dtype: uniform(words, dtype, in_float32)),
        stateless_random_normal_v2=of_floats(stock_normal, _normal),
        stateless_random_uniform_int_v2=integers,
    ):
        yield


def _normal(words: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Box and Muller's two draws from each pair of words."""
    first, second = tf.unstack(tf.reshape(uniform(words, tf.float32), [-1, 2]), 2, 1)
    radius, angle = tf.sqrt(-2 * tf.math.log(tf.maximum(first, 1e-7))), 2 * math.pi * second
    return tf.cast(tf.reshape(tf.stack([radius * tf.sin(angle), radius * tf.cos(angle)], 1), [-1]), dtype)
