"""Dropout that draws 8 or 16 random bits per unit, where Keras draws 32. Its masks differ; their distribution is the
same, with the rate rounded to a multiple of 2**-16."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import Rewrite, Setting


def declines(layer: Any, setting: Setting) -> str | None:
    if setting.device != "CPU":
        return "random bits are cheap on this device"
    if layer.noise_shape is not None:
        return "it has a noise_shape"
    return None if 0.01 <= layer.rate <= 0.99 else "its rate is too near 0 or 1"


def call(layer: Any, _: Setting, own: Callable, inputs: Any, training: Any = False) -> Any:
    if not (training and layer.rate and isinstance(inputs, tf.Tensor)):
        return own(inputs, training=training)
    dtype = tf.uint8 if float(layer.rate * 256).is_integer() else tf.uint16
    levels = 256**dtype.size
    dropped, count = round(layer.rate * levels), tf.size(inputs)
    words = tf.random.stateless_uniform(
        [(count * dtype.size + 3) // 4], layer.seed_generator.next(), None, None, tf.uint32
    )
    draws = tf.reshape(tf.reshape(tf.bitcast(words, dtype), [-1])[:count], tf.shape(inputs))
    return inputs * (tf.cast(draws >= dropped, inputs.dtype) * (levels / (levels - dropped)))


REWRITE = Rewrite("thrifty_dropout", (keras.layers.Dropout,), declines, call)
