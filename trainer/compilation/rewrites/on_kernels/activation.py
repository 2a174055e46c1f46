"""An activation, alone or fused with the batch normalisation and the residual sum before it."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import made_by, with_gradient
from trainer.compilation.rewrites.on_kernels.origins import origin_of, remember
from trainer.kernels import bridge
from trainer.kernels.activation import Activation

KINDS = {
    keras.activations.relu: Activation.RELU,
    keras.activations.relu6: Activation.RELU6,
    keras.activations.silu: Activation.SILU,
    keras.activations.gelu: Activation.GELU,
}


class Fusable(NamedTuple):
    """Of a tensor whose kernel can go on to add a residual, and to activate."""

    compute: Callable[[tf.Tensor | None, Activation], tf.Tensor]


class ThroughActivation(NamedTuple):
    """Of the gradient of an activation's input."""

    x: tf.Tensor
    output_grad: tf.Tensor
    kind: Activation


def elementwise(x: tf.Tensor, kind: Activation, grad: tf.Tensor | None = None) -> tf.Tensor:
    """The activation of `x`, or with `grad` the gradient of `x`."""
    flat = [None if one is None else tf.reshape(one, [-1]) for one in (x, grad)]
    return tf.reshape(bridge.op("activation", "activation")(*flat, activation=kind), keras.ops.shape(x))


def kind_of(function: Callable | None) -> Activation | None:
    """By identity, since an activation of the user's need not be hashable."""
    return next((kind for known, kind in KINDS.items() if known is function), None)


def activate(x: tf.Tensor, function: Callable) -> tf.Tensor:
    """Any other function than those of `KINDS` is applied as it is."""
    if (kind := kind_of(function)) is None:
        return function(x)
    # These have the same slope at their output as at their input, which then need not be stored.
    is_rectifier = kind in (Activation.RELU, Activation.RELU6)

    def forward(given: tf.Tensor) -> tuple:
        y = _fused(x, kind, is_rectifier)
        y = elementwise(given, kind) if y is None else y
        return y, (y,)

    def backward(given: tf.Tensor, y: tf.Tensor, grad: tf.Tensor) -> tf.Tensor:
        return remember(elementwise(y if is_rectifier else given, kind, grad), ThroughActivation(x, grad, kind))

    return with_gradient(forward, backward, function, x)


def _fused(x: tf.Tensor, kind: Activation, may_add: bool) -> tf.Tensor | None:
    if origin := origin_of(x, Fusable):
        return origin.compute(None, kind)
    if not (may_add and made_by(x, "AddV2")):
        return None
    first, second = x.op.inputs
    # A size that is not known could be a 1 that is broadcast.
    if first.shape.is_fully_defined() and first.shape == second.shape:
        for own, residual in ((first, second), (second, first)):
            if origin := origin_of(own, Fusable):
                return origin.compute(tf.stop_gradient(residual), kind)
    return None
