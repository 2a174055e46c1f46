"""Batches, as every source hands them over: arrays in memory, or a stream."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from trainer.aliases import Batch, Nest, Rows, UserData
from trainer.devices import Devices, on_host
from trainer.errors import BadInput


@dataclass
class Arrays:
    """All examples, in the host's memory."""

    tensors: Batch
    batch_size: int
    shuffle: bool
    user_sharded: bool = False  # each worker's data function gave it other examples

    @staticmethod
    def of(arrays: Batch, batch_size: int, shuffle: bool, copy: bool = False) -> Arrays:
        """Without `copy`, a tensor shares an array's memory if that happens to be aligned."""
        with on_host():
            tensors = map_present(lambda array: _tensor(array, copy), keras.tree.lists_to_tuples(arrays))
        return Arrays(tensors, batch_size, shuffle)

    @property
    def rows(self) -> int:
        return rows_of(self.tensors)

    @property
    def steps(self) -> int:
        return math.ceil(self.rows / self.batch_size)


class EpochHooks(Protocol):
    def begin(self, passes: int, seed: int) -> None: ...
    def end(self, complete: bool) -> None: ...


@dataclass
class Stream:
    """Batches that arrive through `tf.data`."""

    open_pass: Callable[[int], tf.data.Dataset]  # the batches of the pass with this number
    steps: int | None  # batches in a pass, if known
    endless: bool = False
    restarts: bool = True  # a generator does not: it can only go on
    replays: bool = False  # every pass is the same dataset, whose order depends on how often it was iterated
    hooks: EpochHooks | None = None
    source: UserData = None  # the user's dataset, or the arguments of their generator
    reads_ahead: bool = True  # batches may be taken from it in the background, at any time
    in_memory: bool = False  # so a pass is cheap, and opening one changes nothing
    sharded: bool = False  # a batch holds this worker's rows alone
    user_sharded: bool = False  # and the user's data function chose them

    @staticmethod
    def of(open_pass: Callable[[int], tf.data.Dataset], **traits: Any) -> Stream:
        with on_host():
            return Stream(open_pass, int(open_pass(0).cardinality()), **traits)


Batches = Arrays | Stream


def steps_per_pass(batches: Batches, devices: Devices) -> int | None:
    """Workers with shares of their own go on until the longest is used up."""
    if not (batches.user_sharded or (isinstance(batches, Stream) and batches.sharded)):
        return batches.steps
    steps = devices.all_gather(batches.steps)
    return None if None in steps else max(steps)


def own_rows(order: np.ndarray, batch_size: int, devices: Devices) -> tuple[np.ndarray, int]:
    """This worker's rows of each batch of `order`, one batch after another, and how many it has of a full batch."""
    whole = len(order) // batch_size * batch_size
    start, end = devices.worker_bounds(batch_size)
    full, last = order[:whole].reshape(-1, batch_size), order[whole:]
    own = np.concatenate([full[:, start:end].ravel(), last[slice(*devices.worker_bounds(len(last)))]])
    return own, max(end - start, 1)


def without_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """With autotuning on, dropping an iterator waits for the tuner's thread, which can sleep for a minute.

    Without it, AUTOTUNE means as many parallel calls as there are cores.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def gatherer(arrays: Nest) -> Callable[[tf.Tensor], Nest]:
    """Picks rows of dense or ragged tensors, inside a dataset's `map`.

    `tf.data` copies a captured tensor for each new iterator. Variables on the same memory are not copied.
    """
    with on_host():
        parts = tf.nest.flatten(arrays, expand_composites=True)
        variables = [None if part is None else tf.Variable(part, trainable=False) for part in parts]

    def rows_at(rows: tf.Tensor) -> Nest:
        # Gathering from a variable itself would make it take a copy of its own.
        values = map_present(lambda variable: variable.read_value(), variables)
        whole = tf.nest.pack_sequence_as(arrays, values, expand_composites=True)
        return map_present(lambda array: tf.gather(array, rows), whole)

    return rows_at


def shuffled(rows: int, seed: int | None, passes: int) -> np.ndarray:
    return np.arange(rows) if seed is None else np.random.default_rng([seed, passes]).permutation(rows)


def leaves_of(nest: Nest) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(nest) if leaf is not None]


def map_present(function: Callable, nest: Nest) -> Nest:
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), nest)


def rows_of(batch: Batch) -> Rows:
    """An int where the shape is known. An op would take the whole array to the GPU, to learn its length."""
    leaf = leaves_of(batch)[0]
    return keras.ops.shape(leaf)[0] if leaf.shape[0] is None else leaf.shape[0]


def first_rows(batch: Batch, count: int) -> Batch:
    def cut(leaf: tf.Tensor) -> tf.Tensor:
        if isinstance(leaf, tf.SparseTensor):
            return tf.sparse.slice(leaf, [0] * leaf.shape.rank, [count, *leaf.dense_shape[1:]])
        return leaf[:count] if leaf.shape.rank else leaf

    with on_host():
        return batch if rows_of(batch) <= count else map_present(cut, batch)


def blank(spec: Nest, rows: int) -> Batch:
    """A batch of zeros."""

    def zeros(one: tf.TypeSpec) -> Nest:
        if isinstance(one, tf.OptionalSpec):
            return tf.experimental.Optional.empty(None)
        if isinstance(one, tf.SparseTensorSpec):
            raise BadInput("Sparse batches cannot be shared out among workers. Make them dense in the data function.")
        dense = tf.zeros([rows, *(size or 1 for size in one.shape[1:])], one.dtype)
        if isinstance(one, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(
                dense, ragged_rank=one.ragged_rank, row_splits_dtype=one.row_splits_dtype
            )
        return dense

    return tf.nest.map_structure(zeros, spec)


def some_inputs(batches: Batches) -> Nest:
    """Two rows of `x`, for data whose passes can be opened again."""
    if isinstance(batches, Arrays):
        return first_rows(batches.tensors[0], 2)
    with on_host():
        dataset = without_autotuning(batches.open_pass(0))
        x = next(iter(dataset.take(1)), blank(dataset.element_spec, rows=2))[0]  # a worker's share may be empty
    return first_rows(x, 2)


class _Borrowed:
    """TensorFlow copies a NumPy array before converting it, which copies again. It converts this one only."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return self._array


def _tensor(array: UserData, copy: bool) -> tf.Tensor:
    if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
        array = array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array
        tensor = tf.constant(_Borrowed(array))
        shared = copy and array.size and np.may_share_memory(np.asarray(memoryview(tensor)), array)
        return tf.raw_ops.DeepCopy(x=tensor) if shared else tensor
    return tf.identity(array if isinstance(array, tf.RaggedTensor) else tf.convert_to_tensor(array))
