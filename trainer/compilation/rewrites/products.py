"""Matrix products in the forms that XLA's fast CPU kernels take.

Those kernels need the left matrix stored by rows. A weight's gradient, `transpose(x) @ grad`, is not, and falls to
one that is two to four times slower, unless the transpose is made for real. They also multiply bfloat16 at twice the
rate, while the rest of a model under XLA is faster in float32.
"""

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import Target, with_gradient
from trainer.internals import tf_private

# With fewer rows to sum over, the slow kernel costs less than the transpose.
ROWS_WORTH_TRANSPOSING = 256


def rounded(x: tf.Tensor, target: Target) -> tf.Tensor:
    return tf.cast(x, tf.bfloat16) if target.bfloat16_products else x


def multiply(a: tf.Tensor, b: tf.Tensor, target: Target, transpose_b: bool = False) -> tf.Tensor:
    """`a @ b`, for code that has its own gradient."""
    if not target.bfloat16_products:
        return tf.matmul(a, b, transpose_b=transpose_b)
    if tf.executing_eagerly() or target.kernels:  # only XLA has the product that widens its result
        a, b = (tf.cast(rounded(x, target), tf.float32) for x in (a, b))
        return tf.matmul(a, b, transpose_b=transpose_b)
    return tf.raw_ops.BatchMatMulV3(x=rounded(a, target), y=rounded(b, target), Tout=tf.float32, adj_y=transpose_b)


def _stored(x: tf.Tensor) -> tf.Tensor:
    """In memory, by rows. Unless it is a vector, XLA may keep a transposed matrix where it is and change its layout."""
    return tf.ensure_shape(tf.reshape(tf_private.xla_barrier(tf.reshape(x, [-1])), tf.shape(x)), x.shape)


def multiply_transposed(a: tf.Tensor, b: tf.Tensor, target: Target) -> tf.Tensor:
    """`transpose(a) @ b`, for code that has its own gradient."""
    few_rows = (a.shape[0] or ROWS_WORTH_TRANSPOSING) < ROWS_WORTH_TRANSPOSING
    if not target.in_cpu_xla or (few_rows and not target.bfloat16_products):
        return tf.matmul(a, b, transpose_a=True)
    if a.shape[1] > b.shape[1] and not few_rows:
        # The narrower matrix and the result are less to move than the wider one.
        return tf.transpose(_stored(multiply_transposed(b, a, target)))
    # It is rounded afterwards: XLA transposes bfloat16 by widening it, and then multiplies in float32.
    return multiply(_stored(tf.transpose(tf_private.xla_barrier(a))), b, target)


def product(a: tf.Tensor, b: tf.Tensor, target: Target) -> tf.Tensor:
    def backward(a: tf.Tensor, b: tf.Tensor, grad: tf.Tensor) -> tuple:
        return multiply(grad, b, target, transpose_b=True), multiply_transposed(a, grad, target)

    if not target.in_xla:
        return a @ b
    return with_gradient(lambda a, b: (multiply(a, b, target), ()), backward, tf.matmul, a, b)


def project(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None, target: Target, axes: int = 1) -> tf.Tensor:
    """Contracts the last `axes` of `x` with the first of `kernel`, as one product of two matrices."""
    inner, outer = kernel.shape[:axes].num_elements(), kernel.shape[axes:]
    matrix = tf.reshape(tf.cast(kernel, x.dtype), [inner, outer.num_elements()])
    flat = product(tf.reshape(x, [-1, inner]), matrix, target)
    flat = flat if bias is None else tf.nn.bias_add(flat, tf.reshape(tf.cast(bias, x.dtype), [-1]))
    return tf.reshape(flat, [*keras.ops.shape(x)[:-axes], *outer])
