"""The gradients of a bias and ReLU, taken after the max pooling that follows them, which leaves less to work on.

The forward pass stays as it is, since TensorFlow fuses those two into the convolution.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from trainer import private
from trainer.compilation.rewrites.base import Rewrite, Setting

KINDS = (keras.layers.MaxPool1D, keras.layers.MaxPool2D, keras.layers.MaxPool3D)


def declines(layer: Any, _: Setting) -> str | None:
    return None if layer.data_format == "channels_last" else "its channels come first"


def _made_by(tensor: Any, *kinds: str) -> bool:
    # Inside a loop or a branch, an op of the enclosing graph is out of the tape's reach.
    inside = tf.is_symbolic_tensor(tensor) and tensor.graph is tf.compat.v1.get_default_graph()
    return inside and tensor.op.type in kinds


@private.custom_gradient
def _straight_through(product: tf.Tensor, activated: tf.Tensor) -> tuple:
    return activated, lambda slope: (slope, None)


@private.custom_gradient
def _as_if_activated(pooled: tf.Tensor, bias: tf.Tensor) -> tuple:
    def gradient(slope: tf.Tensor) -> tuple:
        slope = tf.raw_ops.ReluGrad(gradients=slope, features=pooled)
        return slope, tf.reshape(tf.raw_ops.BiasAddGrad(out_backprop=slope), bias.shape)

    return pooled, gradient


def _product_and_bias(before: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    channels = before.shape[-1]
    if _made_by(before, "AddV2", "BiasAdd"):
        product, bias = before.op.inputs
        per_channel = bias.shape[-1:] == [channels] and bias.shape.num_elements() == channels
        if per_channel and product.shape.as_list() == before.shape.as_list():
            return product, bias
    return before, tf.zeros(channels, before.dtype)


def call(layer: Any, _: Setting, own: Callable, inputs: Any) -> Any:
    if not (_made_by(inputs, "Relu") and inputs.dtype.is_floating and inputs.shape[-1]):
        return own(inputs)
    product, bias = _product_and_bias(inputs.op.inputs[0])
    return _as_if_activated(own(_straight_through(product, tf.stop_gradient(inputs))), bias)


REWRITE = Rewrite("pool_first", KINDS, declines, call)
