"""Convolution of images with the channels last, with its bias and ReLU, and a dense layer as a case of it."""

import math
from typing import NamedTuple

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import with_gradient
from trainer.compilation.rewrites.on_kernels.activation import elementwise
from trainer.compilation.rewrites.on_kernels.origins import origin_of
from trainer.compilation.rewrites.on_kernels.pooling import ThroughPooling
from trainer.compilation.rewrites.on_kernels.shapes import LIKELY_SIZE, Size, outputs_and_padding
from trainer.kernels import bridge
from trainer.kernels.activation import Activation

LEAST_CHANNELS_TO_ROUND = 16  # with fewer, rounding takes longer than it saves
# Below any of these, Winograd's transforms take longer than they save.
LEAST_WINOGRAD_CHANNELS, LEAST_WINOGRAD_SAVING, LEAST_TILES_PER_THREAD = 16, 1.4, 64


class Window(NamedTuple):
    """As a layer gives it. A filter is [height, width, inputs of a group, outputs]; transposed, the last two swap."""

    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    padding: str = "valid"
    transposed: bool = False
    bfloat16: bool = False  # products may round their factors to it
    output_padding: tuple[int, ...] | None = None

    def axes(self, x: tf.Tensor, filter: tf.Tensor) -> list[tuple[Size, Size, Size]]:
        """For the height and the width: the outputs, and the padding before and after."""
        found = []
        for axis, (stride, dilation) in enumerate(zip(self.strides, self.dilations, strict=True)):
            size, reach = keras.ops.shape(x)[axis + 1], (filter.shape[axis] - 1) * dilation + 1
            if self.transposed:  # the padding is that of the convolution from the outputs to the inputs
                size = (size - 1) * stride + self._last_outputs(axis, reach)
            outputs, before, after = outputs_and_padding(size, reach, stride, self.padding)
            found.append((size if self.transposed else outputs, before, after))
        return found

    def _last_outputs(self, axis: int, reach: int) -> int:
        """Transposed, each input but the last gives a stride of outputs."""
        if self.output_padding is None:
            return max(reach, self.strides[axis]) if self.padding == "valid" else self.strides[axis]
        return (reach if self.padding == "valid" else reach % 2) + self.output_padding[axis]

    def is_possible(self, x: tf.Tensor, filter: tf.Tensor) -> bool:
        """As far as a trace can tell: there are outputs, and transposed they lead back to as many inputs."""
        for axis, stride in enumerate(self.strides if self.transposed else ()):
            reach = (filter.shape[axis] - 1) * self.dilations[axis] + 1
            if outputs_and_padding(self._last_outputs(axis, reach), reach, stride, self.padding)[0] != 1:
                return False
        return not any(isinstance(outputs, int) and outputs < 1 for outputs, *_ in self.axes(x, filter))

    def settings(self, x: tf.Tensor, filter: tf.Tensor) -> dict[str, Size]:
        (out_h, top, _), (out_w, left, _) = self.axes(x, filter)
        groups = 1 if self.transposed else x.shape[-1] // filter.shape[2]
        pairs = self.bfloat16 and groups == 1 and min(filter.shape[2:]) >= LEAST_CHANNELS_TO_ROUND
        return {
            **dict(
                zip(("stride_h", "stride_w", "dilation_h", "dilation_w"), self.strides + self.dilations, strict=True)
            ),
            "out_h": out_h,
            "out_w": out_w,
            "top": top,
            "left": left,
            "transposed": self.transposed,
            "groups": groups,
            "k": filter.shape[2 if self.transposed else 3],
            "pairs": pairs,
            "winograd": groups == 1 and not pairs and self._gains_by_winograd(x, filter),
        }

    def _gains_by_winograd(self, x: tf.Tensor, filter: tf.Tensor) -> bool:
        if filter.shape[:2] != (3, 3) or {*self.strides, *self.dilations} != {1} or self.transposed:
            return False
        images, *sides = (LIKELY_SIZE if size is None else size for size in x.shape[:3])
        outputs = [side - 2 * (self.padding == "valid") for side in sides]
        tiles = math.prod((size + 1) // 2 for size in outputs)
        taps = math.prod(3 * size - 2 * (self.padding != "valid") for size in outputs)  # that meet no padding
        has_tiles = images * tiles >= LEAST_TILES_PER_THREAD * max(bridge.threads(), 2)
        is_wide = min(filter.shape[2:]) >= LEAST_WINOGRAD_CHANNELS
        return has_tiles and is_wide and taps >= LEAST_WINOGRAD_SAVING * 16 * tiles

    def plain(self, x: tf.Tensor, filter: tf.Tensor) -> tf.Tensor:
        if self.transposed:
            return keras.ops.conv_transpose(
                x, filter, self.strides, self.padding, self.output_padding, "channels_last", self.dilations
            )
        x = tf.pad(x, [(0, 0), *(axis[1:] for axis in self.axes(x, filter)), (0, 0)])
        if filter.shape[2] > 1 or x.shape[-1] != filter.shape[3]:
            return keras.ops.conv(x, filter, self.strides, "valid", "channels_last", self.dilations)
        # TensorFlow's depthwise op refuses strides that differ.
        y = keras.ops.depthwise_conv(x, tf.transpose(filter, [0, 1, 3, 2]), 1, "valid", "channels_last", self.dilations)
        return y[:, :: self.strides[0], :: self.strides[1]]


def paired(x: tf.Tensor, axis: int) -> tf.Tensor:
    """In bfloat16, with the two halves of an axis side by side in each float."""
    shape = list(keras.ops.shape(x))
    rows, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    shape[axis] = (length + 1) // 2
    pairs = bridge.op("convolution", "pair")(tf.reshape(x, [rows, length * inner]), half=shape[axis] * inner)
    return tf.reshape(pairs, shape)


def _convolved(x: tf.Tensor, filter: tf.Tensor, bias: tf.Tensor | None, **settings: Size) -> tf.Tensor:
    if settings["winograd"]:
        padding = {side: 2 - settings[side] for side in ("top", "left") if settings["transposed"]}
        return bridge.op("winograd", "winograd")(x, filter, bias, **settings | padding)
    if settings["pairs"]:
        x, filter = paired(x, 3), paired(filter, 3 if settings["transposed"] else 2)
    return bridge.op("convolution", "convolve")(x, filter, bias, **settings)


def filter_gradient(
    x: tf.Tensor, grad: tf.Tensor, filter: tf.Tensor, biased: bool, **settings: Size
) -> list[tf.Tensor]:
    """And the bias's."""
    taps = {"taps_h": filter.shape[0], "taps_w": filter.shape[1]}
    if settings["pairs"]:
        # It sums over the images, and a dense layer's over the pixels of its one line.
        axis = 2 if x.shape[:2] == (1, 1) and filter.shape[:2] == (1, 1) and settings["stride_w"] == 1 else 0
        x, grad = paired(x, axis), paired(grad, axis)
    name = ("winograd", "winograd_filter_gradient") if settings["winograd"] else ("convolution", "filter_gradient")
    filter_grad, bias_grad = bridge.op(*name)(x, grad, biased=biased, **taps, **settings)
    return [tf.ensure_shape(filter_grad, filter.shape), bias_grad]


def convolve(x: tf.Tensor, filter: tf.Tensor, bias: tf.Tensor | None, window: Window, relu: bool = False) -> tf.Tensor:
    settings, biased = window.settings(x, filter), bias is not None

    def forward(x: tf.Tensor, filter: tf.Tensor, bias: tf.Tensor | None = None) -> tuple:
        y = _convolved(x, filter, bias, relu=relu, **settings)
        return y, (y,)

    def backward(x: tf.Tensor, filter: tf.Tensor, *rest: tf.Tensor) -> tuple:
        y, grad = rest[-2:]
        if relu:
            origin = origin_of(grad, ThroughPooling)
            grad = origin.through_relu() if origin and origin.x is outputs else elementwise(y, Activation.RELU, grad)
        _, height, width, channels = keras.ops.shape(x)
        back = {"out_h": height, "out_w": width, "k": channels, "transposed": not window.transposed}
        x_grad = _convolved(grad, filter, None, relu=False, **settings | back)
        shared = {name: size for name, size in settings.items() if name not in back}
        if window.transposed:
            weight_grads = [filter_gradient(grad, x, filter, False, **shared)[0], tf.reduce_sum(grad, [0, 1, 2])]
        else:
            weight_grads = filter_gradient(x, grad, filter, biased, **shared)
        return x_grad, *weight_grads[: 1 + biased]

    def plain(x: tf.Tensor, filter: tf.Tensor, bias: tf.Tensor = 0.0) -> tf.Tensor:
        y = window.plain(x, filter) + bias
        return tf.nn.relu(y) if relu else y

    outputs = with_gradient(forward, backward, plain, x, filter, *[bias] * biased)
    return outputs


def as_pixels(x: tf.Tensor, channels: int) -> tf.Tensor:
    return tf.reshape(x, [1, 1, -1, channels])


def dense(
    x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None, axes: int = 1, relu: bool = False, bfloat16: bool = False
) -> tf.Tensor:
    """Contracts the last `axes` of `x` with the first of `kernel`."""
    inner, outer = kernel.shape[:axes].num_elements(), kernel.shape[axes:]
    filter, bias = tf.reshape(kernel, [1, 1, inner, -1]), None if bias is None else tf.reshape(bias, [-1])
    y = convolve(as_pixels(x, inner), filter, bias, Window(bfloat16=bfloat16), relu)
    return tf.reshape(y, [*keras.ops.shape(x)[:-axes], *outer])


def dense_gradient(x: tf.Tensor, grad: tf.Tensor, bfloat16: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """Of the kernel and the bias."""
    x, grad = as_pixels(x, x.shape[-1]), as_pixels(grad, grad.shape[-1])
    filter = tf.TensorSpec([1, 1, x.shape[-1], grad.shape[-1]])
    kernel_grad, bias_grad = filter_gradient(x, grad, filter, True, **Window(bfloat16=bfloat16).settings(x, filter))
    return tf.reshape(kernel_grad, filter.shape[2:]), bias_grad
