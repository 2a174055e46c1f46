"""Scaled dot-product attention, on tensors of [batch, position, head, depth]."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import with_gradient
from trainer.compilation.rewrites.on_kernels.activation import Dropped
from trainer.kernels import bridge


class Weighting(NamedTuple):
    """How scores of [batch, head, query, key] become weights."""

    scale: float
    mask: tf.Tensor | None = None  # which broadcasts to the scores
    causal: bool = False
    blind_is_zero: bool = False  # a query that may see no key attends to none, and not to all alike
    dropped: Dropped | None = None
    cap: float | None = None  # scaled scores become `cap * tanh(score / cap)`, which the kernel cannot do


def attend(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, weighting: Weighting, plain: Callable) -> tf.Tensor:
    scale, mask, causal, blind_is_zero, dropped, _ = weighting
    if mask is not None:
        mask = tf.broadcast_to(mask, [*keras.ops.shape(mask)[:3], keras.ops.shape(key)[1]])
    rest, settings = (mask, scale, *Dropped.as_inputs(dropped)), {"causal": causal, "blind_is_zero": blind_is_zero}

    def forward(*inputs: tf.Tensor) -> tuple:
        return bridge.op("attention", "attention")(*inputs, *rest, **settings), ()

    def backward(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return bridge.op("attention", "attention_gradient")(*inputs[:3], *rest, inputs[3], **settings)

    return with_gradient(forward, backward, plain, query, key, value)
