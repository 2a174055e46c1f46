"""The core of Keras's attention layers: plain batched products, and a softmax with its mask and gradient fused."""

import functools
import inspect
from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target, region, with_gradient, without_kernels
from trainer.compilation.rewrites.on_kernels.attention import Weighting, attend
from trainer.compilation.rewrites.on_kernels.dropout import draw
from trainer.internals import keras_private

MASKED = -1e30


def declines(layer: keras.Layer, target: Target) -> str | None:
    if target.in_xla:
        return "XLA fuses it by itself"
    return "it drops attention weights out" if layer.dropout and without_kernels(layer, target) else None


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


def core(layer: keras.Layer, target: Target, original: Callable, *given: Nest, **named: Nest) -> Nest:
    call = inspect.signature(original).bind(*given, **named).arguments
    inputs, mask = [call[name] for name in ("query", "key", "value")], call.get("attention_mask")
    # Keras broadcasts one key or query over the batch, and a product of stacks does not.
    batches, on_kernels = {x.shape[0] for x in inputs}, target.has_kernel_for(inputs[0])
    if keras_private.wants_attention_scores(layer, call) or inputs[0].shape.rank != 4 or len(batches) > 1:
        return NotImplemented
    if layer.dropout and not (on_kernels and (mask is None or mask.dtype == tf.bool)):
        return NotImplemented
    mask = None if mask is None else tf.cast(mask, tf.bool)
    mask = mask[:, None] if mask is not None and mask.shape.rank == 3 else mask
    # Keras takes another way with dropout, in which a mask also clears the weights.
    weighting = Weighting(inputs[0].shape[-1] ** -0.5, mask, call.get("use_causal_mask", False), bool(layer.dropout))
    if not on_kernels:
        return _in_stock_ops(target, weighting, *inputs), None
    query, key, value = _with_the_same_rows(inputs) if None in batches else inputs
    if layer.dropout and call.get("training"):
        (rows, queries, heads, _), seed = keras.ops.shape(query), keras_private.next_attention_seed(layer)
        weighting = weighting._replace(
            dropped=draw([rows, heads, queries, keras.ops.shape(key)[1]], layer.dropout, seed)
        )
    return attend(query, key, value, weighting, functools.partial(_in_stock_ops, target, weighting)), None


def _with_the_same_rows(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """An unknown number of rows could be a 1 to broadcast. If it is not, nothing is copied."""
    [rows] = tf.unstack(functools.reduce(tf.broadcast_dynamic_shape, [tf.shape(x)[:1] for x in tensors]), 1)
    return [tf.broadcast_to(x, [rows, *keras.ops.shape(x)[1:]]) for x in tensors]


def _in_stock_ops(
    target: Target, weighting: Weighting, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor
) -> tf.Tensor:
    allowed = tf.constant(True) if weighting.mask is None else weighting.mask
    if weighting.causal:
        allowed &= tf.range(keras.ops.shape(query)[1])[:, None] >= tf.range(keras.ops.shape(key)[1])
    query, key, value = (tf.transpose(x, [0, 2, 1, 3]) for x in (query, key, value))
    forward, backward = _softmax(weighting.scale)
    weights = with_gradient(
        lambda scores: region(forward, target)(scores, allowed),
        lambda _, weights, grad: region(backward, target)(weights, grad, allowed),
        lambda scores: forward(scores, allowed)[0],
        tf.matmul(query, key, transpose_b=True),
    )
    weights = tf.where(allowed, weights, 0.0) if weighting.blind_is_zero else weights
    weights = weighting.dropped.plain(weights) if weighting.dropped else weights
    return tf.transpose(weights @ value, [0, 2, 1, 3])


KINDS = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
REWRITE = Rewrite(
    "fused_attention", KINDS, declines, core, keras_private.ATTENTION_CORE, kernels=("attention", "dropout")
)
