"""The core of MultiHeadAttention: plain batched products, and a softmax with its mask and gradient fused."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target, region, with_gradient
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
    allowed = tf.constant(True) if attention_mask is None else tf.cast(attention_mask, tf.bool)
    allowed = allowed[:, None] if allowed.shape.rank == 3 else allowed
    if use_causal_mask:
        allowed &= tf.range(keras.ops.shape(query)[1])[:, None] >= tf.range(keras.ops.shape(key)[1])
    query, key, value = (tf.transpose(x, [0, 2, 1, 3]) for x in (query, key, value))
    forward, backward = _softmax(layer.key_dim**-0.5)
    weights = with_gradient(
        lambda scores: region(forward, target)(scores, allowed),
        lambda _, weights, grad: region(backward, target)(weights, grad, allowed),
        lambda scores: forward(scores, allowed)[0],
        tf.matmul(query, key, transpose_b=True),
    )
    return tf.transpose(weights @ value, [0, 2, 1, 3]), None


REWRITE = Rewrite("fused_attention", (keras.layers.MultiHeadAttention,), declines, core, keras_private.ATTENTION_CORE)
