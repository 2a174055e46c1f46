"""The core of MultiHeadAttention: plain batched products, and a softmax with its mask and gradient fused."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target, region, with_gradient
from trainer.compilation.rewrites.on_kernels.attention import attend
from trainer.internals import keras_private

MASKED = -1e30


def declines(layer: keras.Layer, target: Target) -> str | None:
    if target.in_xla:
        return "XLA fuses it by itself"
    return "it drops attention weights out" if layer.dropout else None


@functools.cache
def _softmax(scale: float) -> tuple[Callable, Callable]:
    def attention_softmax(scores: tf.Tensor, allowed: tf.Tensor) -> tuple:
        weights = tf.cast(tf.nn.softmax(tf.where(allowed, tf.cast(scores, tf.float32) * scale, MASKED)), scores.dtype)
        return weights, (weights,)

    def attention_softmax_gradient(weights: tf.Tensor, grad: tf.Tensor, allowed: tf.Tensor) -> tf.Tensor:
        wide, grad = tf.cast(weights, tf.float32), tf.cast(grad, tf.float32)
        gradient = (grad - tf.reduce_sum(grad * wide, -1, keepdims=True)) * wide * scale
        # A row with nothing allowed has even weights, which depend on no score.
        return tf.cast(tf.where(allowed, gradient, 0.0), weights.dtype)

    return attention_softmax, attention_softmax_gradient


def core(
    layer: keras.Layer,
    target: Target,
    original: Callable,
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    attention_mask: tf.Tensor | None = None,
    training: bool | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Nest:
    # Keras broadcasts one key or query over the batch, and a product of stacks does not.
    batches = {x.shape[0] for x in (query, key, value)}
    if return_attention_scores or query.shape.rank != 4 or len(batches) > 1:
        return NotImplemented
    mask = None if attention_mask is None else tf.cast(attention_mask, tf.bool)
    mask = mask[:, None] if mask is not None and mask.shape.rank == 3 else mask
    scale = layer.key_dim**-0.5
    in_stock_ops = functools.partial(_in_stock_ops, target, mask, use_causal_mask, scale)
    # An unknown number of rows could be a 1 to broadcast.
    if target.has_kernel_for(query) and query.shape[0] is not None:
        return attend(query, key, value, mask, use_causal_mask, scale, in_stock_ops), None
    return in_stock_ops(query, key, value), None


def _in_stock_ops(
    target: Target,
    mask: tf.Tensor | None,
    causal: bool,
    scale: float,
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
) -> tf.Tensor:
    allowed = tf.constant(True) if mask is None else mask
    if causal:
        allowed &= tf.range(keras.ops.shape(query)[1])[:, None] >= tf.range(keras.ops.shape(key)[1])
    query, key, value = (tf.transpose(x, [0, 2, 1, 3]) for x in (query, key, value))
    forward, backward = _softmax(scale)
    weights = with_gradient(
        lambda scores: region(forward, target)(scores, allowed),
        lambda _, weights, grad: region(backward, target)(weights, grad, allowed),
        lambda scores: forward(scores, allowed)[0],
        tf.matmul(query, key, transpose_b=True),
    )
    return tf.transpose(weights @ value, [0, 2, 1, 3])


KINDS = (keras.layers.MultiHeadAttention,)
REWRITE = Rewrite("fused_attention", KINDS, declines, core, keras_private.ATTENTION_CORE, kernels=("attention",))
