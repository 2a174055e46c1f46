"""Dropout with cheaper random numbers. Its masks differ from Keras's; their distribution is the same, with the rate
rounded to a multiple of 2**-16."""

from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target
from trainer.internals import tf_private


def declines(layer: keras.Layer, target: Target) -> str | None:
    if target.device != "CPU":
        return "random bits are cheap on this device"
    if layer.noise_shape is not None:
        return "it has a noise_shape"
    return None if 0.01 <= layer.rate <= 0.99 else "its rate is too near 0 or 1"


def _words(count: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    return tf.random.stateless_uniform([count], seed, None, None, tf.uint32)


def _sliced(count: tf.Tensor, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Two or four draws from each word, where Keras makes one."""
    return tf.reshape(tf.bitcast(_words((count * dtype.size + 3) // 4, seed), dtype), [-1])[:count]


def _hashed(count: tf.Tensor, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Each unit's index, through two keyed rounds of MurmurHash3's finaliser. XLA vectorises this and fuses it into
    its neighbours, while its Philox runs a word at a time and takes longer than the rest of a transformer."""
    bits = tf.cast(tf.range(count), tf.uint32)
    for key in tf.unstack(tf_private.xla_barrier(_words(2, seed))):
        bits ^= key
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            bits = (bits ^ tf.bitwise.right_shift(bits, shift)) * factor
    return tf.cast(tf.bitwise.right_shift(bits, 32 - 8 * dtype.size), tf.int32)


def call(
    layer: keras.Layer, target: Target, original: Callable, inputs: tf.Tensor, training: bool | None = False
) -> Nest:
    if not (training and layer.rate and isinstance(inputs, tf.Tensor)):
        return NotImplemented
    dtype = tf.uint8 if float(layer.rate * 256).is_integer() else tf.uint16
    levels = 256**dtype.size
    dropped = round(layer.rate * levels)
    draws = (_hashed if target.in_xla else _sliced)(tf.size(inputs), layer.seed_generator.next(), dtype)
    kept = tf.cast(tf.reshape(draws, tf.shape(inputs)) >= dropped, inputs.dtype)
    return inputs * (kept * (levels / (levels - dropped)))


REWRITE = Rewrite("thrifty_dropout", (keras.layers.Dropout,), declines, call)
