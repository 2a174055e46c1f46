"""Scaled dot-product attention, on tensors of [batch, position, head, depth]."""

from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import with_gradient
from trainer.kernels import bridge


def attend(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    mask: tf.Tensor | None,
    causal: bool,
    scale: float,
    plain: Callable,
) -> tf.Tensor:
    """`mask` broadcasts to [batch, head, query, key]."""
    if mask is not None:
        mask = mask[(None,) * (4 - mask.shape.rank)]
        mask = tf.broadcast_to(mask, [*keras.ops.shape(mask)[:3], keras.ops.shape(key)[1]])

    def forward(*inputs: tf.Tensor) -> tuple:
        return bridge.op("attention", "attention")(*inputs, mask, scale, causal=causal), ()

    def backward(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return bridge.op("attention", "attention_gradient")(*inputs[:3], mask, scale, inputs[3], causal=causal)

    return with_gradient(forward, backward, plain, query, key, value)
