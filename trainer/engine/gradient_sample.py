"""A few entries of each gradient, which a step that makes no update leaves behind. Plans are compared by them."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from trainer.engine.shares import Gradient

ENTRIES = 64  # of each weight


def variable(weights: int) -> keras.Variable:
    """The loss is its first row."""
    return keras.Variable("zeros", (1 + weights, ENTRIES), "float32", trainable=False, name="gradient_sample")


def record(sample: keras.Variable, loss: tf.Tensor, gradients: Sequence[Gradient]) -> None:
    rows = [_entries(one) for one in (tf.reduce_sum(loss), *gradients)][: sample.shape[0]]
    sample.assign(tf.stack(rows + [_entries(None)] * (sample.shape[0] - len(rows))))


def _entries(gradient: Gradient) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        gradient = tf.reduce_sum(gradient.values, 0)
    if gradient is None or not (size := gradient.shape.num_elements()):
        return tf.zeros(ENTRIES)
    places = np.random.default_rng(0).integers(size, size=ENTRIES)
    return tf.cast(
        tf.raw_ops.Gather(params=tf.raw_ops.Reshape(tensor=gradient, shape=[-1]), indices=places), tf.float32
    )
