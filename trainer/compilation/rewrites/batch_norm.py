"""BatchNormalization as TensorFlow's fused op, where Keras spells it out in a dozen passes over the input."""

from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target

SMALLEST_EPSILON = 1.001e-5  # that cuDNN takes


def declines(layer: keras.Layer, target: Target) -> str | None:
    rank = layer.input_spec.ndim
    if target.in_xla:
        return "XLA fuses it by itself"
    if layer.synchronized or layer.renorm:
        return "it is synchronized or uses renorm"
    if rank < 3 or layer.axis % rank != rank - 1:
        return "its input is no sequence or image with the channels last"
    return "its epsilon is too small for the fused op" if layer.epsilon < SMALLEST_EPSILON else None


def call(
    layer: keras.Layer,
    _: Target,
    original: Callable,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> Nest:
    if mask is not None or not isinstance(inputs, tf.Tensor):
        return NotImplemented
    channels, learning = inputs.shape[-1], bool(training and layer.trainable)
    image = inputs if inputs.shape.rank == 4 else tf.reshape(inputs, [tf.shape(inputs)[0], 1, -1, channels])
    outputs, mean, variance, *_rest = tf.raw_ops.FusedBatchNormV3(
        x=image,
        scale=layer.gamma if layer.scale else tf.ones(channels),
        offset=layer.beta if layer.center else tf.zeros(channels),
        mean=tf.constant([]) if learning else layer.moving_mean,
        variance=tf.constant([]) if learning else layer.moving_variance,
        epsilon=layer.epsilon,
        is_training=learning,
    )
    if learning:
        # The op returns the unbiased variance, and Keras averages the biased one.
        count = tf.cast(tf.size(image) // channels, tf.float32)
        variance *= tf.maximum(count - 1, 1) / count
        for moving, batch in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
            moving.assign(moving * layer.momentum + batch * (1 - layer.momentum))
    if inputs.shape.rank != 4:
        outputs = tf.ensure_shape(tf.reshape(outputs, tf.shape(inputs)), inputs.shape)
    return tf.cast(outputs, layer.compute_dtype)


REWRITE = Rewrite("fused_batch_norm", (keras.layers.BatchNormalization,), declines, call)
