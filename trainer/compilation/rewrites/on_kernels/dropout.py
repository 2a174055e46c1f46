"""Dropout with the mask of `tf.nn.experimental.stateless_dropout`, kept as a byte for each unit."""

import functools

import keras
import tensorflow as tf

from trainer.compilation import draws
from trainer.compilation.rewrites.base import with_gradient
from trainer.compilation.rewrites.on_kernels.activation import Activated, Dropped, ThroughDropout, elementwise
from trainer.compilation.rewrites.on_kernels.origins import origin_of, remember
from trainer.compilation.rewrites.on_kernels.shapes import Size
from trainer.kernels import bridge
from trainer.kernels.activation import Activation


def kept_units(rate: float, key: tf.Tensor, counter: tf.Tensor, count: Size) -> tf.Tensor:
    return bridge.op("dropout", "dropout_mask")(key, counter, rate, size=count)


def dropout(x: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
    dropped = Dropped(draws.dropout_mask(keras.ops.shape(x), seed, functools.partial(kept_units, rate)), rate)

    def forward(given: tf.Tensor) -> tuple:
        source, kind = origin_of(x, Activated) or Activated(given, Activation.NONE)
        return elementwise(source, kind, dropped=dropped), ()

    def backward(_: tf.Tensor, grad: tf.Tensor) -> tf.Tensor:
        return remember(elementwise(grad, Activation.NONE, dropped=dropped), ThroughDropout(grad, dropped))

    return with_gradient(forward, backward, dropped.plain, x)
