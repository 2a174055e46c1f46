"""LayerNormalization with its gradient in closed form, as two fused passes."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import Rewrite, Setting, region, with_gradient


def declines(layer: Any, _: Setting) -> str | None:
    if layer.rms_scaling or layer.gamma is None or layer.beta is None:
        return "it has rms_scaling, or no scale or offset"
    last = len(layer.get_build_config()["input_shape"]) - 1
    return None if keras.tree.flatten(layer.axis) in ([-1], [last]) else "it normalises more than the last axis"


@functools.cache
def _forward(epsilon: float) -> Callable:
    def layer_norm(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple:
        wide = tf.cast(x, tf.float32)
        mean = tf.reduce_mean(wide, -1, keepdims=True)
        inverse = tf.math.rsqrt(tf.reduce_mean(tf.square(wide - mean), -1, keepdims=True) + epsilon)
        return tf.cast((wide - mean) * inverse * gamma + beta, x.dtype), (mean, inverse)

    return layer_norm


def layer_norm_gradient(x: Any, gamma: Any, beta: Any, mean: Any, inverse: Any, slope: Any) -> tuple:
    normal, slope = (tf.cast(x, tf.float32) - mean) * inverse, tf.cast(slope, tf.float32)
    scaled, leading = slope * gamma, list(range(x.shape.rank - 1))
    along = tf.reduce_mean(scaled * normal, -1, keepdims=True)
    of_x = (scaled - tf.reduce_mean(scaled, -1, keepdims=True) - normal * along) * inverse
    return tf.cast(of_x, x.dtype), tf.reduce_sum(slope * normal, leading), tf.reduce_sum(slope, leading)


def call(layer: Any, setting: Setting, own: Callable, inputs: Any) -> Any:
    if not isinstance(inputs, tf.Tensor):
        return own(inputs)
    forward = _forward(layer.epsilon)
    weights = (tf.cast(weight, tf.float32) for weight in (layer.gamma, layer.beta))
    passes = (region(forward, setting), region(layer_norm_gradient, setting), lambda *given: forward(*given)[0])
    return tf.cast(with_gradient(*passes, inputs, *weights), layer.compute_dtype)


REWRITE = Rewrite("fused_layer_norm", (keras.layers.LayerNormalization,), declines, call)
