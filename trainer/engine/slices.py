"""An embedding's gradient is a slice per token. Those of one row are summed before an optimizer squares or clips them.

Keras on TensorFlow leaves them apart, so that Adam sees `a**2 + b**2` where the gradient's square is `(a + b)**2`.
"""

import keras
import tensorflow as tf

from trainer.engine.shares import Gradient
from trainer.kernels import bridge
from trainer.models.hooks import is_users


def summed(gradient: Gradient, optimizer: keras.Optimizer, on_kernels: bool = False) -> Gradient:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    is_sgd = type(optimizer) is keras.optimizers.SGD
    if is_sgd and not (optimizer.clipnorm or optimizer.clipvalue or optimizer.global_clipnorm):
        return gradient  # it only adds them up
    if is_sgd or is_users(optimizer):
        rows, places = tf.unique(gradient.indices)
        values = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
        return tf.IndexedSlices(values, rows, gradient.dense_shape)
    # Keras's other optimizers pass over the whole table anyway.
    shape = tf.get_static_value(gradient.dense_shape)
    rows, values = (gradient.dense_shape if shape is None else shape)[0], gradient.values
    if on_kernels and values.dtype == tf.float32 and values.shape.rank == 2:
        return bridge.op("update", "sum_slices")(values, tf.cast(gradient.indices, tf.int64), rows=rows)
    return tf.math.unsorted_segment_sum(values, gradient.indices, rows)
