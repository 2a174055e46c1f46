"""BatchNormalization as one op, TensorFlow's or our own, where Keras spells it out in a dozen passes over the input."""

from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target
from trainer.compilation.rewrites.on_kernels.batch_norm import batch_norm

SMALLEST_EPSILON = 1.001e-5  # that cuDNN takes


def declines(layer: keras.Layer, target: Target) -> str | None:
    rank = layer.input_spec.ndim
    if target.in_xla:
        return "XLA fuses it by itself"
    if layer.synchronized or layer.renorm:
        return "it is synchronized or uses renorm"
    if (rank < 3 and not target.kernels) or layer.axis % rank != rank - 1:
        return "its input is no sequence or image with the channels last"
    return "its epsilon is too small for the fused op" if layer.epsilon < SMALLEST_EPSILON else None


def scale_and_offset(layer: keras.Layer, channels: int) -> tuple[tf.Tensor, tf.Tensor]:
    return layer.gamma if layer.scale else tf.ones(channels), layer.beta if layer.center else tf.zeros(channels)


def call(
    layer: keras.Layer,
    target: Target,
    original: Callable,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> Nest:
    if mask is not None or not isinstance(inputs, tf.Tensor):
        return NotImplemented
    (gamma, beta), learning = scale_and_offset(layer, inputs.shape[-1]), bool(training and layer.trainable)
    normalize = batch_norm if target.has_kernel_for(inputs) else _stock_op
    moving = (layer.moving_mean, layer.moving_variance)
    outputs, *statistics = normalize(inputs, gamma, beta, layer.epsilon, None if learning else moving)
    for average, of_batch in zip(moving, statistics, strict=True) if learning else ():
        average.assign(average * layer.momentum + of_batch * (1 - layer.momentum))
    return tf.cast(outputs, layer.compute_dtype)


def _stock_op(inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float, moving: tuple | None) -> tuple:
    channels = inputs.shape[-1]
    image = inputs if inputs.shape.rank == 4 else tf.reshape(inputs, [tf.shape(inputs)[0], 1, -1, channels])
    outputs, mean, variance, *_rest = tf.raw_ops.FusedBatchNormV3(
        x=image,
        scale=gamma,
        offset=beta,
        mean=moving[0] if moving else tf.constant([]),
        variance=moving[1] if moving else tf.constant([]),
        epsilon=epsilon,
        is_training=not moving,
    )
    if not moving:
        # The op returns the unbiased variance, and Keras averages the biased one.
        count = tf.cast(tf.size(image) // channels, tf.float32)
        variance *= tf.maximum(count - 1, 1) / count
    if inputs.shape.rank != 4:
        outputs = tf.ensure_shape(tf.reshape(outputs, tf.shape(inputs)), inputs.shape)
    return outputs, mean, variance


REWRITE = Rewrite("fused_batch_norm", (keras.layers.BatchNormalization,), declines, call, kernels=("batch_norm",))
