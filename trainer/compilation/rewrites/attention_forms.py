"""Attention on tensors of [batch, position, head, depth]: whole, block by block, or on our kernel."""

import functools
from collections.abc import Callable
from dataclasses import replace

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.chunks import Chunk, over_chunks
from trainer.compilation.rewrites.base import Target, region, with_gradient
from trainer.compilation.rewrites.on_kernels.attention import Weighting, attend
from trainer.kernels.usage import Usage

MASKED = -1e30
BLOCK = 128  # queries whose scores are held at once

scoreless_forms = Usage()  # those that store no scores


def attention(target: Target, weighting: Weighting, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> Nest:
    """Several heads of queries may share one of keys and values. It gives `NotImplemented` for what `fits` refuses."""
    if not fits(query, key, value):
        return NotImplemented
    if weighting.mask is not None:
        weighting = weighting._replace(mask=weighting.mask[(None,) * (4 - weighting.mask.shape.rank)])
    whole = functools.partial(_whole, target, weighting)
    if target.has_kernel_for(query) and not weighting.cap:
        scoreless_forms.note("kernel")
        query, key, value = with_the_same_rows(query, key, value)
        return attend(query, key, value, weighting, whole)
    if target.blockwise_attention and (query.shape[1] or BLOCK + 1) > BLOCK:
        scoreless_forms.note("blocks")
        return _blockwise(target, weighting, *with_the_same_rows(query, key, value))
    return whole(query, key, value)


def fits(*inputs: tf.Tensor) -> bool:
    """Keras broadcasts one key or query over the batch or the heads, and a product of stacks does not."""
    if any(x.shape.rank != 4 or None in x.shape[2:] for x in inputs) or len({x.shape[0] for x in inputs}) > 1:
        return False
    heads, key_heads, value_heads = (x.shape[2] for x in inputs)
    return key_heads == value_heads and heads % key_heads == 0


def with_the_same_rows(*tensors: tf.Tensor) -> list[tf.Tensor]:
    """An unknown number of rows could be a 1 to broadcast. If it is not, nothing is copied."""
    if tensors[0].shape[0] is not None:
        return list(tensors)
    [rows] = tf.unstack(functools.reduce(tf.broadcast_dynamic_shape, [tf.shape(x)[:1] for x in tensors]), 1)
    return [tf.broadcast_to(x, [rows, *keras.ops.shape(x)[1:]]) for x in tensors]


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


def _heads_first(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> list[tf.Tensor]:
    if (sharing := query.shape[2] // key.shape[2]) > 1:
        key, value = (tf.gather(x, [head // sharing for head in range(query.shape[2])], axis=2) for x in (key, value))
    return [tf.transpose(x, [0, 2, 1, 3]) for x in (query, key, value)]


def _weighted(
    target: Target, weighting: Weighting, places: tf.Tensor, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor
) -> tf.Tensor:
    """With the heads first, for the queries at these `places` in the sequence."""
    allowed = tf.constant(True) if weighting.mask is None else weighting.mask
    if weighting.causal:
        allowed &= places[:, None] >= tf.range(keras.ops.shape(key)[2], dtype=places.dtype)
    scores, scale = tf.matmul(query, key, transpose_b=True), weighting.scale
    if weighting.cap:
        scores, scale = tf.tanh(scores * (scale / weighting.cap)), weighting.cap
    forward, backward = _softmax(scale)
    weights = with_gradient(
        lambda scores: region(forward, target)(scores, allowed),
        lambda _, weights, grad: region(backward, target)(weights, grad, allowed),
        lambda scores: forward(scores, allowed)[0],
        scores,
    )
    weights = tf.where(allowed, weights, tf.zeros([], weights.dtype)) if weighting.blind_is_zero else weights
    return (weighting.dropped.plain(weights) if weighting.dropped else weights) @ value


def _whole(target: Target, weighting: Weighting, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    places = tf.range(keras.ops.shape(query)[1])
    return tf.transpose(_weighted(target, weighting, places, *_heads_first(query, key, value)), [0, 2, 1, 3])


def _blockwise(target: Target, weighting: Weighting, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """The backward pass computes each block's scores again."""
    # XLA's regions would be compiled apart for the loop of each pass.
    queries, target = keras.ops.shape(query)[1], replace(target, regions=False)

    def of_block(flags: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        """A mask may have one row for all queries."""
        last = tf.shape(flags, places.dtype)[2] - 1
        return flags if flags.shape[2] == 1 else tf.gather(flags, tf.minimum(places, last), axis=2)

    def block(places: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
        mask, dropped = weighting.mask, weighting.dropped
        own = weighting._replace(
            mask=None if mask is None else of_block(mask, places),
            dropped=dropped and dropped._replace(kept=of_block(dropped.kept, places)),
        )
        return _weighted(target, own, places, *inputs)

    def forward(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tuple:
        def turn(chunk: Chunk) -> tuple:
            return [block(chunk.places, tf.gather(query, chunk.places, axis=2), key, value)], []

        return over_chunks(turn, queries, BLOCK, [value.dtype], axis=2)[0][0], ()

    def backward(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, grad: tf.Tensor) -> list[tf.Tensor]:
        def turn(chunk: Chunk) -> tuple:
            inputs = [tf.gather(query, chunk.places, axis=2), tf.identity(key), tf.identity(value)]
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                y = block(chunk.places, *inputs)
            seed = tf.where(chunk.is_real[:, None], tf.gather(grad, chunk.places, axis=2), tf.zeros([], grad.dtype))
            query_grad, *others = tape.gradient(y, inputs, seed)
            return [query_grad], others

        of_queries, others = over_chunks(turn, queries, BLOCK, [query.dtype], [key, value], axis=2)
        return [*of_queries, *others]

    plain = functools.partial(_weighted, target, weighting, tf.range(queries))
    return tf.transpose(with_gradient(forward, backward, plain, *_heads_first(query, key, value)), [0, 2, 1, 3])
