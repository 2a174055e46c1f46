"""A few entries of each gradient, which a step that makes no update leaves behind. Plans are compared by them."""

import functools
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
    # Every step is traced with this, so it makes as few ops as it can.
    flat, nothing = tf.constant([-1]), tf.zeros(ENTRIES)
    places = functools.cache(lambda size: tf.constant(np.random.default_rng(0).integers(size, size=ENTRIES)))

    def entries(gradient: Gradient) -> tf.Tensor:
        if isinstance(gradient, tf.IndexedSlices):
            gradient = tf.reduce_sum(gradient.values, 0)
        if gradient is None or not (size := gradient.shape.num_elements()):
            return nothing
        vector = gradient if gradient.shape.rank == 1 else tf.raw_ops.Reshape(tensor=gradient, shape=flat)
        return tf.cast(tf.raw_ops.Gather(params=vector, indices=places(size)), tf.float32)

    rows = [entries(one) for one in (tf.reduce_sum(loss), *gradients)][: sample.shape[0]]
    sample.assign(tf.stack(rows + [nothing] * (sample.shape[0] - len(rows))))
