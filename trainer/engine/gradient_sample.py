"""A few entries of each gradient, which a step that makes no update leaves behind. Plans are compared by them."""

import functools
import math
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from trainer.engine.shares import Gradient

ENTRIES = 64  # of each weight


def variable(weights: int) -> keras.Variable:
    """The loss is its first row."""
    return keras.Variable("zeros", (1 + weights, ENTRIES), "float32", trainable=False, name="gradient_sample")


def record(
    sample: keras.Variable, loss: tf.Tensor, gradients: Sequence[Gradient], weights: Sequence[keras.Variable]
) -> None:
    # Every step is traced with this, so it makes as few ops as it can.
    flat, nothing = tf.constant([-1]), tf.zeros(ENTRIES)
    places = functools.cache(lambda size: tf.constant(_places(size)))

    def entries(gradient: Gradient, shape: Sequence[int] = ()) -> tf.Tensor:
        if isinstance(gradient, tf.IndexedSlices):
            return _of_slices(gradient, shape) if math.prod(shape) else nothing
        if gradient is None or not (size := gradient.shape.num_elements()):
            return nothing
        vector = gradient if gradient.shape.rank == 1 else tf.raw_ops.Reshape(tensor=gradient, shape=flat)
        return tf.cast(tf.raw_ops.Gather(params=vector, indices=places(size)), tf.float32)

    shapes = [weight.shape for weight in weights]
    rows = [entries(tf.reduce_sum(loss)), *map(entries, gradients, shapes, strict=True)][: sample.shape[0]]
    sample.assign(tf.stack(rows + [nothing] * (sample.shape[0] - len(rows))))


def _places(size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(size, size=ENTRIES)


def _of_slices(gradient: tf.IndexedSlices, shape: Sequence[int]) -> tf.Tensor:
    """The entries that the whole gradient has there, since another plan may give it whole."""
    width = math.prod(shape[1:])
    rows, columns = np.divmod(_places(math.prod(shape)), width)
    values = tf.cast(tf.gather(tf.reshape(gradient.values, [-1, width]), columns, axis=1), tf.float32)
    is_own = tf.equal(tf.reshape(tf.cast(gradient.indices, tf.int64), [-1, 1]), rows)
    return tf.reduce_sum(tf.where(is_own, values, 0.0), 0)
