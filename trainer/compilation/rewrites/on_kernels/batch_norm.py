"""Batch and group normalisation, with the channels last."""

import math

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import with_gradient
from trainer.compilation.rewrites.on_kernels.activation import Fusable, ThroughActivation
from trainer.compilation.rewrites.on_kernels.origins import origin_of, remember
from trainer.compilation.rewrites.on_kernels.shapes import shaped_like
from trainer.kernels import bridge
from trainer.kernels.activation import Activation

type Moments = tuple[tf.Tensor, tf.Tensor]  # a mean and a variance


def batch_norm(
    x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float, moving: Moments | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The outputs, and the mean and variance that made them: the batch's own, unless `moving` gives others."""
    moving = moving and (tf.expand_dims(moving[0], 0), tf.expand_dims(moving[1], 0))
    outputs, (mean, variance) = _normalize(x, [1, -1, x.shape[-1]], gamma, beta, epsilon, 1, moving)
    return outputs, tf.squeeze(mean, 0), tf.squeeze(variance, 0)


def group_norm(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float, groups: int) -> tf.Tensor:
    examples, *image, channels = keras.ops.shape(x)
    return _normalize(x, [examples, math.prod(image), channels], gamma, beta, epsilon, channels // groups, None)[0]


def _normalize(
    x: tf.Tensor, shape: list, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float, group: int, moving: Moments | None
) -> tuple[tf.Tensor, Moments]:
    """`shape` is [sets, rows, channels]. In each set, every `group` of neighbouring channels has its own moments."""
    sets = tf.reshape(tf.stop_gradient(x), shape)
    mean, variance = map(tf.stop_gradient, moving) if moving else bridge.op("batch_norm", "moments")(sets, group=group)
    given = (sets, mean, variance, tf.stop_gradient(gamma), tf.stop_gradient(beta), epsilon)

    def compute(residual: tf.Tensor | None, activation: int) -> tf.Tensor | None:
        own = x
        if residual is not None and not x.shape.is_fully_defined():
            if not (isinstance(shape[0], int) and shape[0] == 1):
                return None
            # A size that is not known could be a 1 that is broadcast. Where none is, this copies nothing.
            whole = tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(residual))
            own, residual = (
                tf.ensure_shape(tf.broadcast_to(one, whole), x.shape) for one in (tf.stop_gradient(x), residual)
            )
        rows = sets if own is x else tf.reshape(own, [1, -1, shape[2]])
        residual = None if residual is None else shaped_like(residual, rows)
        return shaped_like(
            bridge.op("batch_norm", "batch_norm")(rows, *given[1:], residual, activation=activation), own
        )

    def backward(_x: tf.Tensor, _gamma: tf.Tensor, _beta: tf.Tensor, grad: tf.Tensor) -> tuple:
        activation, origin = int(Activation.NONE), origin_of(grad, ThroughActivation)
        if origin and origin.x is outputs:
            grad, activation = origin.output_grad, origin.kind
        op, settings = bridge.op("batch_norm", "batch_norm_gradient"), {"group": group, "from_batch": not moving}
        x_grad, *weight_grads = op(*given, tf.reshape(grad, shape), activation=activation, **settings)
        return shaped_like(x_grad, x), *weight_grads

    def plain(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
        def by_group(tensor: tf.Tensor, *leading: int) -> tf.Tensor:
            return tf.reshape(tensor, [*leading, shape[2] // group, group])

        grouped = by_group(x, *shape[:2])
        moments = map(by_group, moving) if moving else tf.nn.moments(grouped, [1, 3], keepdims=True)
        return shaped_like(tf.nn.batch_normalization(grouped, *moments, by_group(beta), by_group(gamma), epsilon), x)

    outputs = with_gradient(lambda *_: (compute(None, Activation.NONE), ()), backward, plain, x, gamma, beta)
    return remember(outputs, Fusable(compute, x)), (mean, variance)
