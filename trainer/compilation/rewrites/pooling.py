"""The gradients of a bias and ReLU, taken after the max pooling that follows them, which leaves less to work on.

The forward pass stays as it is, since TensorFlow fuses those two into the convolution.
"""

from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target, made_by
from trainer.compilation.rewrites.on_kernels.pooling import max_pool
from trainer.internals import tf_private

KINDS = (keras.layers.MaxPool1D, keras.layers.MaxPool2D, keras.layers.MaxPool3D)


def declines(layer: keras.Layer, _: Target) -> str | None:
    return None if layer.data_format == "channels_last" else "its channels come first"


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


def call(layer: keras.Layer, target: Target, original: Callable, inputs: tf.Tensor) -> Nest:
    if target.has_kernel_for(inputs) and inputs.shape.rank == 4:
        return max_pool(inputs, layer.pool_size, layer.strides, layer.padding)
    if target.has_kernel_for(inputs) and inputs.shape.rank == 3:
        image = tf.expand_dims(inputs, 1)
        return tf.squeeze(max_pool(image, (1, *layer.pool_size), (1, *layer.strides), layer.padding), 1)
    if not (made_by(inputs, "Relu") and inputs.dtype.is_floating and inputs.shape[-1]):
        return NotImplemented
    product, bias = _product_and_bias(inputs.op.inputs[0])
    return _as_if_activated(original(_straight_through(product, tf.stop_gradient(inputs))), bias)


def _bias_and_relu(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(x + tf.reduce_mean(x, list(range(x.shape.rank - 1))) * -0.5)


REWRITE = Rewrite("pool_first", KINDS, declines, call, upstream=_bias_and_relu, kernels=("pooling", "activation"))
