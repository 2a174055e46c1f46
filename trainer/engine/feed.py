"""Where batches come from, and how far through them training is."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer import private
from trainer.devices import Devices
from trainer.engine.batches import Shard, map_present, rows_of, shard_bounds

# Resident data takes memory from activations, once per replica.
RESIDENT_SHARE = 0.1


@dataclass
class Position:
    passes: int = 0  # completed passes over the data
    batches: int = 0  # of the current pass


class Feed(ABC):
    """Hands out readers, which compiled code takes batches from."""

    steps: int | None  # batches in a pass, if known
    spec: Any  # of a batch
    endless = False
    restarts = True  # a generator does not: it can only go on
    has_short_batch = False  # for which a graph is traced apart
    arrays: Any = None  # all of the data, if it is in memory

    def __init__(self, devices: Devices) -> None:
        self.devices = devices
        self.position = Position()

    @property
    @abstractmethod
    def sample(self) -> Any:
        """A batch to build and tune on. Looking at it uses up nothing."""

    @property
    def batch_rows(self) -> int:
        return int(rows_of(self.sample))

    @abstractmethod
    def reader(self, count: int) -> tuple[Any, int]:
        """A reader at the current position, and how many of `count` batches to ask of it."""

    @abstractmethod
    def rehearsal(self, count: int) -> tuple[Any, int]:
        """As `reader`, for batches that do not count."""

    @abstractmethod
    def advance(self, asked: int, done: int) -> bool:
        """Note how many batches were read. Returns whether the pass is over."""

    def seek(self, position: Position) -> None:
        self.position = position

    def next_pass(self) -> None:
        self.position = Position(self.position.passes + 1)

    def begin_epoch(self) -> None:  # noqa: B027
        """For sources with hooks of their own."""

    def end_epoch(self) -> None:  # noqa: B027
        """For sources with hooks of their own."""


def shuffled(rows: int, seed: int | None, passes: int) -> np.ndarray:
    return np.arange(rows) if seed is None else np.random.default_rng([seed, passes]).permutation(rows)


class ArrayReader(NamedTuple):
    copies: list[Any]  # the arrays, for each local replica
    orders: list[tf.Tensor]
    start: tf.Tensor
    rows: Any  # per batch; a Python int makes shapes static


class ArrayFeed(Feed):
    """Arrays on the device, gathered inside the compiled loop."""

    def __init__(self, arrays: Any, batch_size: int, seed: int | None, devices: Devices) -> None:
        super().__init__(devices)
        self.arrays, self.rows = arrays, int(rows_of(arrays))
        self.batch_size = min(batch_size, self.rows)
        self.steps = math.ceil(self.rows / self.batch_size)
        self.has_short_batch = self.rows % self.batch_size > 0
        self.seed = seed  # None keeps the order
        self._sample = map_present(lambda array: array[: self.batch_size], arrays)
        self.spec = map_present(tf.type_spec_from_value, self._sample)
        self._copies = self._on_each_device(arrays)
        self._orders: tuple[Any, list[tf.Tensor]] = (None, [])

    def _on_each_device(self, nest: Any) -> list[Any]:
        if self.devices.kind == "CPU":
            return [nest] * len(self.devices.names)
        copies = []
        for name in self.devices.names:
            with tf.device(name):
                # TensorFlow keeps int32 tensors on the host, and would copy them over on every call.
                copies.append(
                    map_present(lambda x: tf.identity(tf.cast(x, tf.int64) if x.dtype == tf.int32 else x), nest)
                )
        return copies

    @property
    def sample(self) -> Any:
        return self._sample

    def reader(self, count: int) -> tuple[ArrayReader, int]:
        return self._reader_at(self.position.batches, count)

    def rehearsal(self, count: int) -> tuple[ArrayReader, int]:
        return self._reader_at(0, count)

    def _reader_at(self, batch: int, count: int) -> tuple[ArrayReader, int]:
        key = (self.seed, self.seed is not None and self.position.passes)
        if self._orders[0] != key:
            self._orders = (key, self._on_each_device(tf.constant(shuffled(self.rows, *key))))
        start = batch * self.batch_size
        full, rest = divmod(self.rows - start, self.batch_size)
        reader = ArrayReader(
            self._copies, self._orders[1], tf.constant(start, tf.int64), self.batch_size if full else rest
        )
        return reader, min(count, max(full, 1))

    def advance(self, asked: int, done: int) -> bool:
        self.position.batches += done
        return self.position.batches == self.steps


def gather(reader: ArrayReader, index: tf.Tensor, spec: Any, devices: Devices) -> list[Shard]:
    shards = []
    for replica, (first, count, rows) in enumerate(shard_bounds(reader.rows, devices)):
        with tf.device(devices.names[replica]), tf.name_scope("input"):
            begin = reader.start + index * reader.rows + first
            # Not `tf.slice`, whose start XLA takes for a constant, and so compiles anew for every block.
            picked = tf.gather(reader.orders[replica], begin + tf.range(count, dtype=tf.int64))
            arrays = zip(tf.nest.flatten(reader.copies[replica]), tf.nest.flatten(spec), strict=True)
            leaves = [None if x is None else tf.cast(tf.gather(x, picked), like.dtype) for x, like in arrays]
            shards.append(Shard(tf.nest.pack_sequence_as(spec, leaves), rows))
    return shards


def fits_on_device(arrays: Any, devices: Devices) -> bool:
    leaves = [leaf for leaf in tf.nest.flatten(arrays, expand_composites=True) if leaf is not None]
    if devices.kind == "CPU":
        return True
    if any(leaf.dtype == tf.string for leaf in leaves):
        return False
    size = sum(leaf.shape.num_elements() * (8 if leaf.dtype == tf.int32 else leaf.dtype.size) for leaf in leaves)
    return size <= RESIDENT_SHARE * private.device_memory(devices.names[0])
