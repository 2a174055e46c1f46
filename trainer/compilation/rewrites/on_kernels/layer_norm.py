"""Layer normalisation over the last axis, or without an offset RMS normalisation."""

import tensorflow as tf

from trainer.compilation.rewrites.base import with_gradient
from trainer.compilation.rewrites.on_kernels.shapes import as_rows, shaped_like
from trainer.kernels import bridge


def layer_norm(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor | None, epsilon: float) -> tf.Tensor:
    centred = beta is not None

    def forward(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor | None = None) -> tuple:
        y, *statistics = bridge.op("layer_norm", "layer_norm")(as_rows(x), gamma, beta, epsilon, centred=centred)
        return shaped_like(y, x), statistics

    def backward(x: tf.Tensor, gamma: tf.Tensor, *rest: tf.Tensor) -> tuple:
        mean, inverse, grad = rest[-3:]
        op = bridge.op("layer_norm", "layer_norm_gradient")
        x_grad, *weight_grads = op(as_rows(x), gamma, mean, inverse, as_rows(grad), centred=centred)
        return shaped_like(x_grad, x), *weight_grads[: 1 + centred]

    def plain(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor = 0.0) -> tf.Tensor:
        x = x - tf.reduce_mean(x, -1, keepdims=True) if centred else x
        return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + epsilon) * gamma + beta

    return with_gradient(forward, backward, plain, x, gamma, *[beta] * centred)
