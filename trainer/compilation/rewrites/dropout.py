"""Dropout with Keras's own masks, made with less work: under XLA, only a byte for each unit is ever stored."""

import functools
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation import draws
from trainer.compilation.rewrites.base import Rewrite, Target, region
from trainer.compilation.rewrites.on_kernels.activation import Dropped
from trainer.compilation.rewrites.on_kernels.dropout import dropout, kept_units
from trainer.compilation.rewrites.on_kernels.shapes import Size
from trainer.internals import keras_private, tf_private


def declines(layer: keras.Layer, target: Target) -> str | None:
    if target.device != "CPU":
        return "random bits are cheap on this device"
    if layer.noise_shape is not None:
        return "it has a noise_shape"
    return None if 0 < layer.rate < 1 else "its rate is 0 or 1"


@functools.cache
def _mask(rate: float, dtype: tf.DType, in_float32: bool) -> Callable:
    def dropout_mask(seed: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
        lanes = draws.philox_lanes(key, counter, count)
        kept = [draws.uniform(lane, dtype, in_float32) >= rate for lane in lanes]
        return tf.bitcast(tf_private.xla_barrier(draws.packed(kept, tf.uint32)), tf.uint8)

    return dropout_mask


def draw(layer: keras.layers.Dropout, shape: Sequence[Size], target: Target) -> Dropped:
    """The layer's next mask."""

    def kept(key: tf.Tensor, counter: tf.Tensor, count: Size) -> tf.Tensor:
        if target.kernels and layer.compute_dtype == "float32":
            return kept_units(layer.rate, key, counter, count)
        uniform, philox = tf_private.stateless_random_ops.stateless_random_uniform_v2, tf.random.Algorithm.PHILOX.value
        return uniform(tf.stack([count]), key, counter, philox, layer.compute_dtype) >= layer.rate

    return Dropped(draws.dropout_mask(shape, keras_private.next_seed(layer.seed_generator), kept), layer.rate)


def is_by_unit(layer: keras.Layer) -> bool:
    """Whether it is a dropout that draws once for each unit of its input."""
    return type(layer) is keras.layers.Dropout and layer.noise_shape is None and 0 < layer.rate < 1


def in_a_micro_batch(layer: keras.layers.Dropout, target: Target, inputs: tf.Tensor, training: bool = False) -> Nest:
    return draw(layer, keras.ops.shape(inputs), target).plain(inputs) if training else inputs


def call(
    layer: keras.Layer, target: Target, original: Callable, inputs: tf.Tensor, training: bool | None = False
) -> Nest:
    if not (training and isinstance(inputs, tf.Tensor) and inputs.dtype in draws.MANTISSA_BITS):
        return NotImplemented
    seed, shape = keras_private.next_seed(layer.seed_generator), tf.shape(inputs)
    if target.has_kernel_for(inputs):
        return dropout(inputs, layer.rate, seed)
    if target.in_xla or target.regions:
        count = tf.size(inputs)
        mask = region(_mask(layer.rate, inputs.dtype, target.float32_draws), target)(seed, count)
        kept = tf.reshape(tf.reshape(mask, [-1])[:count], shape)
    else:
        kept = tf.random.stateless_uniform(shape, seed, dtype=inputs.dtype) >= layer.rate
    return inputs * (tf.cast(kept, inputs.dtype) / (1 - layer.rate))


REWRITE = Rewrite("thrifty_dropout", (keras.layers.Dropout,), declines, call, kernels=("dropout", "activation"))
