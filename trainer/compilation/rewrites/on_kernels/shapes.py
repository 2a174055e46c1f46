"""Reshaping for kernels, which take tensors of a fixed rank."""

import keras
import tensorflow as tf

type Size = int | tf.Tensor

LIKELY_SIZE = 32  # of an axis that is not known while tracing


def as_rows(x: tf.Tensor) -> tf.Tensor:
    return x if x.shape.rank == 2 else tf.reshape(x, [-1, x.shape[-1]])


def as_image(x: tf.Tensor) -> tf.Tensor:
    """A sequence is an image of one line."""
    return x if x.shape.rank == 4 else tf.expand_dims(x, 1)


def shaped_like(x: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, keras.ops.shape(other))


def outputs_and_padding(inputs: Size, reach: int, stride: int, padding: str) -> tuple[Size, Size, Size]:
    """Along one axis, for a window that spans `reach` inputs: the outputs, and the padding before and after."""
    if padding == "valid":
        return (inputs - reach) // stride + 1, 0, 0
    outputs = (inputs + stride - 1) // stride
    if padding == "causal":
        return outputs, reach - 1, 0
    needed = (outputs - 1) * stride + reach - inputs
    needed = max(needed, 0) if isinstance(needed, int) else tf.maximum(needed, 0)
    return outputs, needed // 2, needed - needed // 2
