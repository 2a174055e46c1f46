"""Zero padding, upsampling and average pooling of images on our own kernel."""

from collections.abc import Callable

import keras
import tensorflow as tf
from keras import layers

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target, without_kernels
from trainer.compilation.rewrites.on_kernels.resampling import average, interpolate, spread


def declines(layer: keras.Layer, target: Target) -> str | None:
    if layer.data_format != "channels_last":
        return "its channels come first"
    if isinstance(layer, layers.UpSampling2D) and layer.interpolation not in ("nearest", "bilinear"):
        return "its interpolation is neither nearest nor bilinear"
    if isinstance(layer, layers.AveragePooling2D) and (layer.strides != layer.pool_size or layer.padding != "valid"):
        return "its windows are padded, or do not lie side by side"
    return without_kernels(layer, target)


def call(layer: keras.Layer, target: Target, original: Callable, inputs: tf.Tensor) -> Nest:
    if not target.has_kernel_for(inputs):
        return NotImplemented
    if isinstance(layer, layers.ZeroPadding2D):
        return spread(inputs, (1, 1), layer.padding, original)
    if isinstance(layer, layers.UpSampling2D) and layer.interpolation == "bilinear":
        return interpolate(inputs, layer.size, original)
    if isinstance(layer, layers.UpSampling2D):
        return spread(inputs, layer.size, ((0, 0), (0, 0)), original)
    image = tuple(inputs.shape[1:3])
    if not all(image):
        return NotImplemented
    if isinstance(layer, layers.AveragePooling2D):
        fits = all(size >= window for size, window in zip(image, layer.pool_size, strict=True))
        return average(inputs, layer.pool_size, original) if fits else NotImplemented
    means = average(inputs, image, lambda x: tf.reduce_mean(x, [1, 2], keepdims=True))
    return means if layer.keepdims else tf.squeeze(means, [1, 2])


KINDS = (layers.ZeroPadding2D, layers.UpSampling2D, layers.AveragePooling2D, layers.GlobalAveragePooling2D)
REWRITE = Rewrite("direct_resampling", KINDS, declines, call, kernels=("resampling",))
