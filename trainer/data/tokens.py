"""Texts as a preset's tokens, in batches that are padded to a few lengths."""

import itertools
import zlib
from collections.abc import Sequence
from types import SimpleNamespace

import keras
import numpy as np
import tensorflow as tf

from trainer.aliases import Nest
from trainer.data.batches import Stream, gatherer
from trainer.data.sequences import bucket_lengths
from trainer.devices import on_host
from trainer.errors import BadInput

USUAL_LENGTH = 256  # presets allow thousands of tokens, which few machines can train on
SHORTEST_LENGTH = 3  # a token between those that mark the start and the end
TEXTS_AT_ONCE = 256  # that a tokenizer is given
INPUTS = {"token_ids", "padding_mask", "segment_ids"}


def positions(task: keras.Model) -> int | None:
    """The most tokens that the model can read, if it has a limit."""
    return getattr(task.backbone, "max_sequence_length", None)


def set_length(task: keras.Model, asked: int | None) -> int:
    """Settles the most tokens per example. The preprocessor keeps that, and is saved with the model."""
    if others := sorted(set(task.input) - INPUTS):
        raise BadInput(f"{type(task).__name__} needs {others[0]} beside its text. Name a preset for text alone.")
    limit = positions(task)
    if asked and limit and asked > limit:
        raise BadInput(f"data.length={asked} is more than the {limit} tokens that this preset reads. Lower it.")
    if asked and asked < SHORTEST_LENGTH:
        raise BadInput(f"data.length={asked} leaves no room for text. Raise it.")
    length = asked or min(task.preprocessor.sequence_length, limit or USUAL_LENGTH, USUAL_LENGTH)
    task.preprocessor.sequence_length = length
    return length


def tokenised(task: keras.Model, texts: Sequence[str]) -> list[np.ndarray]:
    """Whole, and without the tokens that mark a start or an end."""
    parts = (task.preprocessor.tokenizer(list(part)) for part in itertools.batched(texts, TEXTS_AT_ONCE, strict=False))
    return [np.asarray(row, "int32") for part in parts for row in part]


def start_tokens(task: keras.Model) -> list[int]:
    """What a language model expects before a text."""
    start = task.preprocessor.tokenizer.start_token_id if task.preprocessor.add_start_token else None
    return [] if start is None else [start]


def ragged(rows: Sequence[np.ndarray]) -> tf.RaggedTensor:
    return tf.RaggedTensor.from_row_lengths(np.concatenate(rows).astype("int32"), list(map(len, rows)))


def model_inputs(task: keras.Model, tokens: tf.RaggedTensor, length: int | tf.Tensor) -> dict[str, tf.Tensor]:
    """Padded on the right, as the preset's own preprocessor does."""
    shape = tf.stack([tokens.nrows(), tf.cast(length, tf.int64)])
    ids = tf.ensure_shape(tokens.to_tensor(task.preprocessor.tokenizer.pad_token_id or 0, shape=shape), [None, None])
    mask = tf.ensure_shape(tf.sequence_mask(tokens.row_lengths(), length), [None, None])
    every = {"token_ids": ids, "padding_mask": mask, "segment_ids": tf.zeros_like(ids)}
    return {name: every[name] for name in task.input}


class TokenRows:
    """Rows of tokens with a label each. Without labels, each token is the label of the one before it."""

    def __init__(
        self, task: keras.Model, rows: Sequence[np.ndarray], labels: np.ndarray | None, seed: int | None = None
    ) -> None:
        self._task, self._labels, self._seed = task, labels, seed or 0
        with on_host():
            self._tokens = ragged(rows)
            self._rows_at = gatherer((self._tokens, None if labels is None else tf.constant(labels)))
        longest = task.preprocessor.sequence_length
        # A model that takes no mask reads its padding, so it must always get as much.
        lengths = bucket_lengths(longest) if "padding_mask" in task.input else np.array([longest])
        self._padded = lengths[np.searchsorted(lengths, [len(row) - (labels is None) for row in rows])]

    def __len__(self) -> int:
        return len(self._padded)

    def batched(self, batch_size: int, shuffle: bool) -> Stream:
        def open_pass(passes: int) -> tf.data.Dataset:
            # All that is random follows from the seed and the pass, so a resumed run sees the same batches.
            arrange = np.random.default_rng([self._seed, passes]).permutation if shuffle else np.asarray
            order = arrange(np.arange(len(self._padded)))
            # Cut across the lengths, so that only one batch is short, and few shapes need compiling.
            first, *others = _cut(order[np.argsort(-self._padded[order], kind="stable")], batch_size)
            # The longest stays first: memory is judged by it, and a lack of memory shows at once.
            return self._dataset([first, *(others[place] for place in arrange(np.arange(len(others))))])

        # By its source, a run knows its data again when it resumes.
        parts: tuple = (self._tokens.values, self._tokens.row_splits, [] if self._labels is None else self._labels)
        source = SimpleNamespace(checksums=str([zlib.crc32(np.ascontiguousarray(part)) for part in parts]))
        return Stream.of(open_pass, in_memory=True, source=source)

    def in_order(self, batch_size: int) -> tf.data.Dataset:
        with on_host():
            return self._dataset(_cut(np.arange(len(self._padded)), batch_size))

    def _dataset(self, batches: list[np.ndarray]) -> tf.data.Dataset:
        @tf.autograph.experimental.do_not_convert
        def gather(rows: tf.Tensor, length: tf.Tensor) -> tuple[Nest, ...]:
            tokens, labels = self._rows_at(rows)
            if labels is not None:
                return model_inputs(self._task, tokens, length), labels
            following = model_inputs(self._task, tokens[:, 1:], length)["token_ids"]
            real = tf.sequence_mask(tokens.row_lengths() - 1, length, tf.float32)
            return model_inputs(self._task, tokens[:, :-1], length), following, tf.ensure_shape(real, [None, None])

        lengths = np.array([self._padded[rows].max() for rows in batches])
        return tf.data.Dataset.from_tensor_slices((ragged(batches), lengths)).map(gather).prefetch(2)


def _cut(order: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return np.split(order, range(batch_size, len(order), batch_size))
