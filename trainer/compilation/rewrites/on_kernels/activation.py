"""An activation, alone or fused with the normalisation and residual sum before it, or the dropout after it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import made_by, with_gradient
from trainer.compilation.rewrites.on_kernels.origins import origin_of, remember
from trainer.compilation.rewrites.on_kernels.shapes import shaped_like
from trainer.internals import hub_private
from trainer.kernels import bridge
from trainer.kernels.activation import GELU_CUBIC, GELU_LINEAR, Activation, leaky_relu


def gelu_by_tanh(x: tf.Tensor) -> tf.Tensor:
    """TensorFlow's own spends most of its time on a power."""
    wide = tf.cast(x, tf.float32)
    return tf.cast(wide * tf.sigmoid(wide * (GELU_LINEAR + GELU_CUBIC * tf.square(wide))), x.dtype)


KINDS = {
    keras.activations.relu: Activation.RELU,
    keras.activations.relu6: Activation.RELU6,
    keras.activations.silu: Activation.SILU,
    keras.activations.gelu: Activation.GELU,
    gelu_by_tanh: Activation.GELU_BY_TANH,
    keras.activations.leaky_relu: leaky_relu(0.2),
}
SLOPES = (1e-30, 1e30)  # that are positive in float32


class Fusable(NamedTuple):
    """Of a tensor whose kernel can go on to add a residual, and to activate."""

    compute: Callable[[tf.Tensor | None, int], tf.Tensor | None]  # None for a residual that it cannot add
    x: tf.Tensor  # what it was made from, which has its shape


class ThroughActivation(NamedTuple):
    """Of the gradient of an activation's input."""

    x: tf.Tensor
    output_grad: tf.Tensor
    kind: int


class Activated(NamedTuple):
    """Of an activation's output that the backward pass does not need."""

    x: tf.Tensor
    kind: int


class Dropped(NamedTuple):
    """One draw of dropout."""

    kept: tf.Tensor
    rate: float

    def plain(self, x: tf.Tensor) -> tf.Tensor:
        return tf.where(self.kept, x / (1 - self.rate), tf.zeros([], x.dtype))

    @staticmethod
    def as_inputs(dropped: Dropped | None) -> tuple[tf.Tensor | None, float]:
        """The mask, and the scale of what it keeps."""
        return (dropped.kept, 1 / (1 - dropped.rate)) if dropped else (None, 1.0)


class ThroughDropout(NamedTuple):
    """Of the gradient of a dropout's input."""

    output_grad: tf.Tensor
    dropped: Dropped


def elementwise(x: tf.Tensor, kind: int, grad: tf.Tensor | None = None, dropped: Dropped | None = None) -> tf.Tensor:
    """The activation of `x` and then dropout, or with `grad` the gradient of `x`."""
    kept, scale = Dropped.as_inputs(dropped)
    flat = [None if one is None else tf.reshape(one, [-1]) for one in (x, grad, kept)]
    return shaped_like(bridge.op("activation", "activation")(*flat, scale, activation=kind), x)


def with_slope(slope: float) -> Callable:
    return functools.partial(keras.activations.leaky_relu, negative_slope=slope)


def kind_of(function: Callable | None) -> int | None:
    """By identity, since an activation of the user's need not be hashable."""
    if isinstance(function, functools.partial) and function.func is keras.activations.leaky_relu:
        slope = function.keywords.get("negative_slope")
        return leaky_relu(slope) if isinstance(slope, float | int) and SLOPES[0] < slope < SLOPES[1] else None
    function = gelu_by_tanh if hub_private.is_gelu_by_tanh(function) else function
    return next((kind for known, kind in KINDS.items() if known is function), None)


def activate(x: tf.Tensor, function: Callable) -> tf.Tensor:
    """A function that is of no known kind is applied as it is."""
    if (kind := kind_of(function)) is None:
        return function(x)
    # These have the same slope at their output as at their input, which then need not be stored.
    is_rectifier = kind not in (Activation.SILU, Activation.GELU, Activation.GELU_BY_TANH)
    fused = _fused(x, kind, is_rectifier)

    def forward(given: tf.Tensor) -> tuple:
        y = elementwise(given, kind) if fused is None else fused
        return y, (y,)

    def backward(given: tf.Tensor, y: tf.Tensor, grad: tf.Tensor) -> tf.Tensor:
        x_grad = elementwise(y if is_rectifier else given, kind, *origin_of(grad, ThroughDropout) or [grad])
        return remember(x_grad, ThroughActivation(x, grad, kind))

    y = with_gradient(forward, backward, function, x)
    return remember(y, Activated(tf.stop_gradient(x), kind)) if fused is None and not is_rectifier else y


def _fused(x: tf.Tensor, kind: int, may_add: bool) -> tf.Tensor | None:
    if origin := origin_of(x, Fusable):
        return origin.compute(None, kind)
    if not (may_add and made_by(x, "AddV2")):
        return None
    first, second = x.op.inputs
    if first.shape == second.shape:
        for own, residual in ((first, second), (second, first)):
            if origin := origin_of(own, Fusable):
                return origin.compute(tf.stop_gradient(residual), kind)
    return None
