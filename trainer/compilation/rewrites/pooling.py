"""The gradients of a bias and ReLU, taken after the max pooling that follows them, which leaves less to work on.

The forward pass stays as it is, since TensorFlow fuses those two into the convolution.
"""

from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target, made_by, without_kernels
from trainer.compilation.rewrites.on_kernels.pooling import max_pool
from trainer.compilation.rewrites.on_kernels.shapes import as_image
from trainer.internals import tf_private

GLOBAL = (keras.layers.GlobalMaxPool1D, keras.layers.GlobalMaxPool2D)
KINDS = (keras.layers.MaxPool1D, keras.layers.MaxPool2D, keras.layers.MaxPool3D, *GLOBAL)


def declines(layer: keras.Layer, target: Target) -> str | None:
    if layer.data_format != "channels_last":
        return "its channels come first"
    return without_kernels(layer, target) if isinstance(layer, GLOBAL) else None


@tf_private.custom_gradient
def _straight_through(product: tf.Tensor, activated: tf.Tensor) -> tuple:
    return activated, lambda grad: (grad, None)


@tf_private.custom_gradient
def _as_if_activated(pooled: tf.Tensor, bias: tf.Tensor) -> tuple:
    def gradient(grad: tf.Tensor) -> tuple:
        grad = tf.raw_ops.ReluGrad(gradients=grad, features=pooled)
        return grad, tf.reshape(tf.raw_ops.BiasAddGrad(out_backprop=grad), bias.shape)

    return pooled, gradient


def _product_and_bias(before: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    channels = before.shape[-1]
    if made_by(before, "AddV2", "BiasAdd"):
        product, bias = before.op.inputs
        per_channel = bias.shape[-1:] == [channels] and bias.shape.num_elements() == channels
        if per_channel and product.shape.as_list() == before.shape.as_list():
            return product, bias
    return before, tf.zeros(channels, before.dtype)


def _on_kernels(layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    image, line = as_image(inputs), (1,) * (4 - inputs.shape.rank)
    if not isinstance(layer, GLOBAL):
        pooled = max_pool(image, line + tuple(layer.pool_size), line + tuple(layer.strides), layer.padding)
        return tf.squeeze(pooled, 1) if line else pooled
    pooled = max_pool(image, keras.ops.shape(image)[1:3], (1, 1), "valid", is_global=True)
    return tf.reshape(pooled, [-1, *[1] * (inputs.shape.rank - 2) * layer.keepdims, inputs.shape[-1]])


def call(layer: keras.Layer, target: Target, original: Callable, inputs: tf.Tensor) -> Nest:
    if target.has_kernel_for(inputs) and inputs.shape.rank in (3, 4):
        return _on_kernels(layer, inputs)
    if isinstance(layer, GLOBAL) or not (made_by(inputs, "Relu") and inputs.dtype.is_floating and inputs.shape[-1]):
        return NotImplemented
    product, bias = _product_and_bias(inputs.op.inputs[0])
    return _as_if_activated(original(_straight_through(product, tf.stop_gradient(inputs))), bias)


def _bias_and_relu(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(x + tf.reduce_mean(x, list(range(x.shape.rank - 1))) * -0.5)


REWRITE = Rewrite("pool_first", KINDS, declines, call, upstream=_bias_and_relu, kernels=("pooling", "activation"))
