"""Max pooling of images with the channels last."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import with_gradient
from trainer.compilation.rewrites.on_kernels.activation import elementwise
from trainer.compilation.rewrites.on_kernels.origins import remember
from trainer.compilation.rewrites.on_kernels.shapes import outputs_and_padding
from trainer.kernels import bridge
from trainer.kernels.activation import Activation


class ThroughPooling(NamedTuple):
    """Of the gradient of a pooling's input."""

    x: tf.Tensor
    # That gradient, carried on through a ReLU that made `x`. The ReLU's part is done on the smaller tensor.
    through_relu: Callable[[], tf.Tensor]


def max_pool(
    x: tf.Tensor, size: tuple[int, ...], strides: tuple[int, ...], padding: str, is_global: bool = False
) -> tf.Tensor:
    """Under global pooling, equal maxima share the gradient."""
    (out_h, top, _), (out_w, left, _) = (
        outputs_and_padding(*axis, padding) for axis in zip(keras.ops.shape(x)[1:3], size, strides, strict=True)
    )
    window = {"taps_h": size[0], "taps_w": size[1], "stride_h": strides[0], "stride_w": strides[1]}
    window |= {"top": top, "left": left, "ties_share": is_global}

    def forward(given: tf.Tensor) -> tuple:
        y = bridge.op("pooling", "max_pool")(given, out_h=out_h, out_w=out_w, **window)
        return y, (y,)

    def backward(given: tf.Tensor, y: tf.Tensor, grad: tf.Tensor) -> tf.Tensor:
        def routed(grad: tf.Tensor) -> tf.Tensor:
            return bridge.op("pooling", "max_pool_gradient")(given, y, grad, **window)

        return remember(routed(grad), ThroughPooling(x, lambda: routed(elementwise(y, Activation.RELU, grad))))

    def plain(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(x, [1, 2], True) if is_global else tf.nn.max_pool2d(x, size, strides, padding.upper())

    return with_gradient(forward, backward, plain, x)
