"""Convolutions in one and two dimensions on our own kernel: dense, grouped, depthwise, separable and transposed."""

from collections.abc import Callable

import keras
import tensorflow as tf
from keras import layers

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target, without_kernels
from trainer.compilation.rewrites.on_kernels.activation import activate
from trainer.compilation.rewrites.on_kernels.convolution import Window, convolve
from trainer.compilation.rewrites.on_kernels.shapes import as_image

DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose)


def declines(layer: keras.Layer, target: Target) -> str | None:
    if layer.data_format != "channels_last":
        return "its channels come first"
    return without_kernels(layer, target)


def _each_channel_repeated(x: tf.Tensor, times: int) -> tf.Tensor:
    return tf.reshape(tf.stack([x] * times, -1), [*keras.ops.shape(x)[:-1], x.shape[-1] * times])


def call(layer: keras.Layer, target: Target, original: Callable, inputs: tf.Tensor) -> Nest:
    if not (target.has_kernel_for(inputs) and inputs.shape.rank == layer.rank + 2):
        return NotImplemented
    x, missing = as_image(inputs), 2 - layer.rank
    strides, dilations = ((1,) * missing + tuple(steps) for steps in (layer.strides, layer.dilation_rate))
    window = Window(strides, dilations, layer.padding, isinstance(layer, TRANSPOSED), target.bfloat16_products)
    if getattr(layer, "output_padding", None) is not None:
        window = window._replace(output_padding=(0,) * missing + tuple(layer.output_padding))

    def filter_of(kernel: keras.Variable, depthwise: bool) -> tf.Tensor:
        shape = [1] * missing + list(kernel.shape)
        return tf.reshape(kernel, [*shape[:2], 1, shape[2] * shape[3]] if depthwise else shape)

    is_separable = isinstance(layer, SEPARABLE)
    filter = filter_of(
        layer.depthwise_kernel if is_separable else layer.kernel, isinstance(layer, DEPTHWISE + SEPARABLE)
    )
    if not window.is_possible(x, filter):
        return NotImplemented  # Keras says what is wrong
    if (multiplier := getattr(layer, "depth_multiplier", 1)) > 1:
        x = _each_channel_repeated(x, multiplier)
    if is_separable:
        x = convolve(x, filter, None, window)
        filter, window = filter_of(layer.pointwise_kernel, False), Window(bfloat16=window.bfloat16)
    relu = layer.activation is keras.activations.relu
    y = convolve(x, filter, layer.bias, window, relu)
    y = tf.squeeze(y, 1) if missing else y
    return y if relu or layer.activation is None else activate(y, layer.activation)


KINDS = (layers.Conv1D, layers.Conv2D, *DEPTHWISE, *SEPARABLE, *TRANSPOSED)
REWRITE = Rewrite("direct_convolution", KINDS, declines, call, kernels=("convolution", "winograd", "activation"))
