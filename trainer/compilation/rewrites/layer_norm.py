"""LayerNormalization with its gradient in closed form, as two fused passes. Our kernel also does RMSNormalization."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target, region, with_gradient, without_kernels
from trainer.compilation.rewrites.on_kernels.layer_norm import layer_norm
from trainer.internals import hub_private

hub_kind = hub_private.kind_among(*hub_private.RMS_NORMS)


def declines(layer: keras.Layer, target: Target) -> str | None:
    if hub_kind(layer):
        return without_kernels(layer, target)
    if isinstance(layer, keras.layers.RMSNormalization):
        if reason := without_kernels(layer, target):
            return reason
    elif layer.rms_scaling or layer.gamma is None or layer.beta is None:
        return "it has rms_scaling, or no scale or offset"
    last = len(layer.get_build_config()["input_shape"]) - 1
    return None if keras.tree.flatten(layer.axis) in ([-1], [last]) else "it normalises more than the last axis"


@functools.cache
def _forward(epsilon: float) -> Callable:
    def normalized(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple:
        wide = tf.cast(x, tf.float32)
        mean = tf.reduce_mean(wide, -1, keepdims=True)
        inverse = tf.math.rsqrt(tf.reduce_mean(tf.square(wide - mean), -1, keepdims=True) + epsilon)
        return tf.cast((wide - mean) * inverse * gamma + beta, x.dtype), (mean, inverse)

    return normalized


def layer_norm_gradient(
    x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, mean: tf.Tensor, inverse: tf.Tensor, grad: tf.Tensor
) -> tuple:
    normal, grad = (tf.cast(x, tf.float32) - mean) * inverse, tf.cast(grad, tf.float32)
    scaled, leading = grad * gamma, list(range(x.shape.rank - 1))
    along = tf.reduce_mean(scaled * normal, -1, keepdims=True)
    of_x = (scaled - tf.reduce_mean(scaled, -1, keepdims=True) - normal * along) * inverse
    return tf.cast(of_x, x.dtype), tf.reduce_sum(grad * normal, leading), tf.reduce_sum(grad, leading)


def call(layer: keras.Layer, target: Target, original: Callable, *given: tf.Tensor, **named: tf.Tensor) -> Nest:
    [inputs], is_rms = (*given, *named.values()), not isinstance(layer, keras.layers.LayerNormalization)
    if target.has_kernel_for(inputs) and layer.compute_dtype == "float32":
        gamma, beta = (layer.scale, None) if is_rms else (layer.gamma, layer.beta)
        gamma = gamma + offset if (offset := hub_private.scale_offset(layer)) else gamma
        return layer_norm(inputs, gamma, beta, keras.config.epsilon() if layer.epsilon is None else layer.epsilon)
    if is_rms or not isinstance(inputs, tf.Tensor):
        return NotImplemented
    forward = _forward(layer.epsilon)
    weights = (tf.cast(weight, tf.float32) for weight in (layer.gamma, layer.beta))
    passes = (region(forward, target), region(layer_norm_gradient, target), lambda *given: forward(*given)[0])
    return tf.cast(with_gradient(*passes, inputs, *weights), layer.compute_dtype)


KINDS = (keras.layers.LayerNormalization, keras.layers.RMSNormalization)
REWRITE = Rewrite("fused_layer_norm", KINDS, declines, call, kernels=("layer_norm",), other_kind=hub_kind)
