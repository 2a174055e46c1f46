"""The form that an array takes on a device, so that its rows can be gathered there."""

import tensorflow as tf

from trainer.aliases import Batch, Nest
from trainer.devices import on_host

WORD = tf.int64
# A GPU has no gather for these, so TensorFlow would bring the whole array to the host for every batch.
PACKED_ON_GPU = (tf.uint8, tf.int8, tf.uint16, tf.int16, tf.uint32, tf.uint64)


def widened(tensor: tf.Tensor) -> tf.Tensor:
    """TensorFlow keeps int32 tensors on the host, and would copy them over for every use."""
    return tf.cast(tensor, tf.int64) if tensor.dtype == tf.int32 else tensor


def narrowed(batch: Batch, spec: Nest) -> Batch:
    """With the types that the data has. The step does this itself, so that no int32 has to cross into it."""
    return tf.nest.map_structure(
        lambda leaf, like: leaf if leaf is None or leaf.dtype == like.dtype else tf.cast(leaf, like.dtype), batch, spec
    )


def _is_packed(dtype: tf.DType, device: str) -> bool:
    return dtype in PACKED_ON_GPU and tf.DeviceSpec.from_string(device).device_type == "GPU"


def _words_per_row(shape: tf.TensorShape, dtype: tf.DType) -> int:
    return -(-shape[1:].num_elements() * dtype.size // WORD.size)


def stored_bytes(array: tf.Tensor, device: str) -> int:
    if _is_packed(array.dtype, device):
        return array.shape[0] * _words_per_row(array.shape, array.dtype) * WORD.size
    return array.shape.num_elements() * (tf.int64 if array.dtype == tf.int32 else array.dtype).size


def store(array: tf.Tensor, device: str) -> tf.Tensor:
    """The rows of small integers are packed into 64-bit words, which take no more room."""
    with on_host():
        stored = widened(array)
        if _is_packed(array.dtype, device):
            rows, words = array.shape[0], _words_per_row(array.shape, array.dtype)
            per_word, flat = WORD.size // array.dtype.size, tf.reshape(array, [rows, -1])
            padded = tf.pad(flat, [[0, 0], [0, words * per_word - flat.shape[1]]])
            stored = tf.bitcast(tf.reshape(padded, [rows, words, per_word]) if per_word > 1 else padded, WORD)
    with tf.device(device):
        return tf.identity(stored)


def gather(stored: tf.Tensor, picked: tf.Tensor, like: tf.TensorSpec, device: str) -> tf.Tensor:
    """The rows `picked` of the array that `store` was given, still widened."""
    rows = tf.gather(stored, picked)
    if not _is_packed(like.dtype, device):
        return rows
    count, width = picked.shape[0] or -1, like.shape[1:].num_elements()
    flat = tf.reshape(tf.bitcast(rows, like.dtype), [count, stored.shape[1] * WORD.size // like.dtype.size])
    return tf.reshape(flat if flat.shape[1] == width else flat[:, :width], [count, *like.shape[1:]])
