"""Dropout with the mask of `tf.nn.experimental.stateless_dropout`, kept as a byte for each unit."""

import math
from collections.abc import Sequence

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import with_gradient
from trainer.compilation.rewrites.on_kernels.activation import Activated, Dropped, ThroughDropout, elementwise
from trainer.compilation.rewrites.on_kernels.origins import origin_of, remember
from trainer.compilation.rewrites.on_kernels.shapes import Size
from trainer.kernels import bridge
from trainer.kernels.activation import Activation


def kept_units(key: tf.Tensor, counter: tf.Tensor, rate: float, count: Size) -> tf.Tensor:
    return bridge.op("dropout", "dropout_mask")(key, counter, rate, size=count)


def draw(shape: Sequence[Size], rate: float, seed: tf.Tensor) -> Dropped:
    key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
    size = math.prod(one if isinstance(one, int) else tf.cast(one, tf.int64) for one in shape)
    return Dropped(tf.reshape(kept_units(key, counter, rate, size), shape), rate)


def dropout(x: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
    dropped = draw(keras.ops.shape(x), rate, seed)

    def forward(given: tf.Tensor) -> tuple:
        source, kind = origin_of(x, Activated) or Activated(given, Activation.NONE)
        return elementwise(source, kind, dropped=dropped), ()

    def backward(_: tf.Tensor, grad: tf.Tensor) -> tf.Tensor:
        return remember(elementwise(grad, Activation.NONE, dropped=dropped), ThroughDropout(grad, dropped))

    return with_gradient(forward, backward, dropped.plain, x)
