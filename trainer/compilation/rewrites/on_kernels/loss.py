"""TensorFlow's sparse softmax cross-entropy, which Keras's loss of that name ends in."""

import math
from contextlib import AbstractContextManager

import keras
import tensorflow as tf

from trainer.compilation import executor
from trainer.compilation.rewrites.base import with_gradient
from trainer.compilation.rewrites.on_kernels.shapes import LIKELY_SIZE, as_rows
from trainer.internals.patching import patched
from trainer.kernels import bridge

LEAST_LOGITS = 2**14  # with fewer, checking the labels takes longer than the kernel saves
stock = tf.nn.sparse_softmax_cross_entropy_with_logits


def applied() -> AbstractContextManager:
    """A loss is no layer, so the function itself is replaced while a step is traced."""
    return patched(tf.nn, sparse_softmax_cross_entropy_with_logits=_on_kernels_if_large)


def _on_kernels_if_large(labels: tf.Tensor, logits: tf.Tensor, name: str | None = None) -> tf.Tensor:
    is_plain = all(isinstance(one, tf.Tensor) and one.shape.rank for one in (labels, logits))
    if not (is_plain and logits.dtype == tf.float32 and labels.dtype in (tf.int32, tf.int64) and logits.shape[-1]):
        return stock(labels, logits, name)
    is_large = math.prod(size or LIKELY_SIZE for size in logits.shape) >= LEAST_LOGITS
    if not (is_large and labels.shape.is_compatible_with(logits.shape[:-1])):
        return stock(labels, logits, name)
    return cross_entropy(labels, logits)


def _checked(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Labels that do not fit go to TensorFlow's op, whose error says what is wrong."""
    shape = tf.shape(logits)
    fits = tf.reduce_all((labels >= 0) & (labels < logits.shape[-1])) & tf.reduce_all(tf.shape(labels) == shape[:-1])

    def refuse(labels: tf.Tensor) -> list[tf.Tensor]:
        # Grappler would drop that op if nothing read its result.
        return [tf.ensure_shape(tf.cast(stock(labels, tf.zeros(shape)), labels.dtype), labels.shape)]

    return executor.once_if(~fits, refuse, labels)[0]


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return of_checked_labels(_checked(labels, logits), logits)


def of_checked_labels(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    flat = tf.reshape(tf.cast(labels, tf.int64), [-1])

    def forward(rows: tf.Tensor) -> tuple:
        loss, *kept = bridge.op("loss", "cross_entropy")(rows, flat)
        return loss, kept

    def backward(rows: tf.Tensor, *rest: tf.Tensor) -> tf.Tensor:
        return bridge.op("loss", "cross_entropy_gradient")(rows, flat, *rest)

    loss = with_gradient(forward, backward, lambda rows: stock(flat, rows), as_rows(logits))
    return tf.reshape(loss, keras.ops.shape(logits)[:-1])
