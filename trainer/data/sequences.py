"""Token sequences of varying length, padded to a few lengths so that XLA compiles a few times."""

import numpy as np
import tensorflow as tf

from trainer.aliases import UserData
from trainer.data.batches import Stream, gatherer
from trainer.data.examples import Description, Examples
from trainer.devices import on_host
from trainer.errors import BadInput

SHORTEST_BUCKET = 8
MAX_BUCKETS = 6


def is_ragged(x: UserData) -> bool:
    if isinstance(x, tf.RaggedTensor):
        return True
    listed = isinstance(x, list) or (isinstance(x, np.ndarray) and x.dtype == object)
    return listed and len({len(row) if hasattr(row, "__len__") else None for row in x}) > 1


def as_object_array(x: UserData) -> np.ndarray:
    rows = [np.asarray(row) for row in (x.numpy() if isinstance(x, tf.RaggedTensor) else x)]
    if any(row.ndim != 1 or (row.size and (row.dtype.kind not in "iu" or row.min() < 1)) for row in rows):
        raise BadInput("Sequences of varying length must hold token ids from 1 up, since 0 pads them.")
    return np.fromiter(rows, dtype=object, count=len(rows))


def bucket_lengths(longest: int) -> np.ndarray:
    halved = [-(-longest // 2**times) for times in range(MAX_BUCKETS)]
    return np.array(sorted({longest, *(length for length in halved if length >= SHORTEST_BUCKET)}))


class Buckets:
    """Batches whose rows are padded to their bucket's length. Each pass has the same shapes, in a new order."""

    def __init__(self, arrays: tuple[np.ndarray, ...], lengths: np.ndarray, seed: int | None) -> None:
        self._arrays, self._seed = arrays, seed
        self._buckets = np.searchsorted(lengths, [len(row) for row in arrays[0]])
        self._lengths = lengths

    def __len__(self) -> int:
        return len(self._buckets)

    def batched(self, batch_size: int, shuffle: bool) -> Stream:
        with on_host():
            tokens = tf.RaggedTensor.from_row_lengths(
                np.concatenate(self._arrays[0]).astype("int32"), [len(row) for row in self._arrays[0]]
            )
            rows_at = gatherer((tokens, *map(tf.constant, self._arrays[1:])))

        @tf.autograph.experimental.do_not_convert
        def gather(rows: tf.Tensor, length: tf.Tensor) -> tuple:
            own, *rest = rows_at(rows)
            padded = own.to_tensor(shape=tf.stack([tf.size(rows, tf.int64), length]))
            return (tf.ensure_shape(padded, [None, None]), *rest)

        def open_pass(passes: int) -> tf.data.Dataset:
            random = np.random.default_rng([self._seed or 0, passes])
            arrange = random.permutation if shuffle else np.asarray
            batches = []
            for bucket, length in enumerate(self._lengths):
                rows = arrange(np.flatnonzero(self._buckets == bucket))
                batches += [(rows[start : start + batch_size], length) for start in range(0, len(rows), batch_size)]
            picked, lengths = zip(*(batches[index] for index in arrange(np.arange(len(batches)))), strict=True)
            ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(picked), [len(rows) for rows in picked])
            return tf.data.Dataset.from_tensor_slices((ragged, np.array(lengths))).map(gather).prefetch(2)

        return Stream.of(open_pass, in_memory=True)


def bucketed(splits: list[tuple[np.ndarray, ...]], description: Description, seed: int | None) -> Examples:
    if description.task == "next_token":
        raise BadInput("Sequences of varying length take one label each. Pad them yourself for a label per token.")
    every = np.concatenate([part[0] for part in splits])
    lengths = bucket_lengths(max(map(len, every)))
    description.input_shape, description.padded = [None], True
    description.vocabulary = max(int(row.max(initial=0)) for row in every) + 1
    train, *validation = (Buckets(part, lengths, seed) for part in splits)
    return Examples(train, validation[0] if validation else None, description)
