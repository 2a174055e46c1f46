"""Padding, upsampling and averaging of images with the channels last."""

from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import with_gradient
from trainer.compilation.rewrites.on_kernels.shapes import Size
from trainer.kernels import bridge


def _linear(x: tf.Tensor, plain: Callable, spreads: bool, scale: float | tf.Tensor, **sizes: Size) -> tf.Tensor:
    there, back = (bridge.op("resampling", name) for name in ("spread", "sum_blocks")[:: 1 if spreads else -1])
    return with_gradient(lambda x: (there(x, scale, **sizes), ()), lambda _, grad: back(grad, scale, **sizes), plain, x)


def spread(x: tf.Tensor, block: tuple[int, int], padding: tuple[tuple[int, int], ...], plain: Callable) -> tf.Tensor:
    """Each pixel becomes a block, and the image gets a border of zeros."""
    (_, h, w, _), ((top, bottom), (left, right)) = keras.ops.shape(x), padding
    large = {"large_h": top + h * block[0] + bottom, "large_w": left + w * block[1] + right}
    return _linear(x, plain, True, 1.0, h=h, w=w, block_h=block[0], block_w=block[1], top=top, left=left, **large)


def average(x: tf.Tensor, block: tuple[int, int], plain: Callable) -> tf.Tensor:
    """Over blocks that do not overlap. Pixels that fill no whole block are left out."""
    _, h, w, _ = keras.ops.shape(x)
    sizes = {"h": h // block[0], "w": w // block[1], "large_h": h, "large_w": w, "top": 0, "left": 0}
    return _linear(x, plain, False, 1 / (block[0] * block[1]), block_h=block[0], block_w=block[1], **sizes)


def interpolate(x: tf.Tensor, block: tuple[int, int], plain: Callable) -> tf.Tensor:
    """Each pixel becomes a block, bilinearly."""
    op, (_, h, w, _) = bridge.op("resampling", "interpolate"), keras.ops.shape(x)
    blocks = {"block_h": block[0], "block_w": block[1]}
    return with_gradient(
        lambda x: (op(x, out_h=h * block[0], out_w=w * block[1], backward=False, **blocks), ()),
        lambda _, grad: op(grad, out_h=h, out_w=w, backward=True, **blocks),
        plain,
        x,
    )
