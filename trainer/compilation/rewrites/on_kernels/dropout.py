"""Dropout with the mask of `tf.nn.experimental.stateless_dropout`, kept as a byte for each unit."""

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import with_gradient
from trainer.kernels import bridge


def dropout(x: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
    key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
    size, shape = x.shape.num_elements(), keras.ops.shape(x)
    kept = bridge.op("dropout", "dropout_mask")(key, counter, rate, size=tf.size(x, tf.int64) if size is None else size)

    def masked(values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(bridge.op("dropout", "masked")(tf.reshape(values, [-1]), kept, 1 / (1 - rate)), shape)

    def plain(x: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.reshape(kept, shape), x / (1 - rate), 0.0)

    return with_gradient(lambda x: (masked(x), ()), lambda _, grad: masked(grad), plain, x)
