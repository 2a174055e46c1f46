"""Batch normalisation over every axis but the last."""

import tensorflow as tf

from trainer.compilation.rewrites.base import with_gradient
from trainer.compilation.rewrites.on_kernels.activation import Fusable, ThroughActivation
from trainer.compilation.rewrites.on_kernels.origins import origin_of, remember
from trainer.compilation.rewrites.on_kernels.shapes import as_rows, shaped_like
from trainer.kernels import bridge
from trainer.kernels.activation import Activation


def batch_norm(
    x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float, moving: tuple[tf.Tensor, tf.Tensor] | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The outputs, and the mean and variance that made them: the batch's own, unless `moving` gives others."""
    rows = as_rows(tf.stop_gradient(x))
    mean, variance = map(tf.stop_gradient, moving) if moving else bridge.op("batch_norm", "moments")(rows)
    given = (rows, mean, variance, tf.stop_gradient(gamma), tf.stop_gradient(beta), epsilon)

    def compute(residual: tf.Tensor | None, activation: Activation) -> tf.Tensor:
        residual = None if residual is None else as_rows(residual)
        return shaped_like(bridge.op("batch_norm", "batch_norm")(*given, residual, activation=activation), x)

    def backward(_x: tf.Tensor, _gamma: tf.Tensor, _beta: tf.Tensor, grad: tf.Tensor) -> tuple:
        activation, origin = Activation.NONE, origin_of(grad, ThroughActivation)
        if origin and origin.x is outputs:
            grad, activation = origin.output_grad, origin.kind
        op = bridge.op("batch_norm", "batch_norm_gradient")
        x_grad, *weight_grads = op(*given, as_rows(grad), activation=activation, from_batch=not moving)
        return shaped_like(x_grad, x), *weight_grads

    def plain(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
        moments = moving or tf.nn.moments(x, list(range(x.shape.rank - 1)))
        return tf.nn.batch_normalization(x, *moments, beta, gamma, epsilon)

    outputs = with_gradient(lambda *_: (compute(None, Activation.NONE), ()), backward, plain, x, gamma, beta)
    return remember(outputs, Fusable(compute)), mean, variance
