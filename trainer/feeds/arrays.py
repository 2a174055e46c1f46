"""Arrays: kept on each device if they are small enough, and otherwise gathered on the host."""

import functools
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.aliases import Batch, Nest, Rows
from trainer.data.batches import Arrays, Stream, first_rows, gatherer, leaves_of, map_present, own_rows, shuffled
from trainer.devices import Devices, on_host
from trainer.feeds import resident
from trainer.feeds.feed import Feed
from trainer.feeds.shards import Shard, shard_bounds
from trainer.internals import tf_private

# Resident data takes memory from activations, once per replica.
RESIDENT_SHARE = 0.1


class ArrayReader(NamedTuple):
    """Each list has an entry for each local replica, on its device."""

    copies: list[Nest]
    orders: list[tf.Tensor]
    start: tf.Tensor  # where in the order the next batch begins
    rows: Rows  # per batch; an int makes shapes static

    def is_at_last_batch(self) -> bool:
        return int(self.start) + self.rows == len(self.orders[0])

    def with_rows_as_tensor(self) -> ArrayReader:
        with on_host():
            return self._replace(rows=tf.constant(self.rows, tf.int64))

    def spec_for_any_length(self) -> ArrayReader:
        def relaxed(array: tf.Tensor) -> Nest:
            return tf.TensorSpec([None, *array.shape[1:]], array.dtype) if isinstance(array, tf.Tensor) else array

        return self._replace(copies=map_present(relaxed, self.copies), orders=map_present(relaxed, self.orders))


class Cursors:
    """Where each device is in a reader's order. Each counts for itself, so that the host need not tell it."""

    def __init__(self, devices: Devices) -> None:
        self._devices, self._places = devices, []
        for name in devices.names:
            with tf.device(name):
                self._places.append(tf.Variable(0, dtype=tf.int64, trainable=False))

    def move_to(self, reader: ArrayReader) -> None:
        for place, device in zip(self._places, self._devices.names, strict=True):
            with tf.device(device):
                place.assign(reader.start)

    def next_shards(self, reader: ArrayReader, spec: Nest) -> list[Shard]:
        shards = []
        for replica, (first, count, rows) in enumerate(shard_bounds(reader.rows, self._devices)):
            device = self._devices.names[replica]
            with tf.device(device), tf.name_scope("input"):
                start = self._places[replica].assign_add(reader.rows) - reader.rows
                # Not `tf.slice`, whose start XLA takes for a constant, and so compiles anew for every block.
                picked = tf.gather(reader.orders[replica], start + tf.range(first, first + count, dtype=tf.int64))
                arrays = zip(tf.nest.flatten(reader.copies[replica]), tf.nest.flatten(spec), strict=True)
                leaves = [None if x is None else resident.gather(x, picked, like, device) for x, like in arrays]
                shards.append(Shard(tf.nest.pack_sequence_as(spec, leaves), rows))
        return shards


class ArrayFeed(Feed):
    """Arrays on each replica's device, gathered inside the compiled loop."""

    def __init__(self, batches: Arrays, devices: Devices, seed: int) -> None:
        super().__init__(devices)
        self.arrays, self.rows, self.steps = batches.tensors, batches.rows, batches.steps
        self.batch_size = min(batches.batch_size, self.rows)
        self.has_short_batch = self.rows % self.batch_size > 0
        self._seed = seed if batches.shuffle else None
        self._sample = first_rows(self.arrays, self.batch_size)
        self.spec = map_present(tf.type_spec_from_value, self._sample)
        self._copies = self._on_each_device(self.arrays)
        self._orders: tuple[Any, list[tf.Tensor]] = (None, [])

    def _on_each_device(self, nest: Nest) -> list[Nest]:
        if self.devices.kind == "CPU":
            return [nest] * len(self.devices.names)
        return [map_present(lambda x, name=name: resident.store(x, name), nest) for name in self.devices.names]

    @property
    def sample(self) -> Batch:
        return self._sample

    @functools.cached_property
    def signature(self) -> str:
        return repr(map_present(lambda leaf: f"{type(leaf).__name__} {leaf.dtype.name} {leaf.shape[1:]}", self.spec))

    def last_read(self) -> Batch:
        start = (self.position.batches - 1) * self.batch_size
        order = shuffled(self.rows, self._seed, self.position.passes)
        with on_host():
            return map_present(lambda array: tf.gather(array, order[start : start + self.batch_size]), self.arrays)

    def reader(self, count: float) -> tuple[ArrayReader, Any]:
        return self._reader_at(self.position.batches, count)

    def rehearsal(self, count: float) -> tuple[ArrayReader, Any]:
        return self._reader_at(0, count)

    def _reader_at(self, batch: int, count: float) -> tuple[ArrayReader, Any]:
        key = (self._seed, self._seed is not None and self.position.passes)
        if self._orders[0] != key:
            with on_host():
                self._orders = (key, self._on_each_device(tf.constant(shuffled(self.rows, *key))))
        start = batch * self.batch_size
        full, rest = divmod(self.rows - start, self.batch_size)
        with on_host():
            rows = self.batch_size if full else rest
            reader = ArrayReader(self._copies, self._orders[1], tf.constant(start, tf.int64), rows)
        return reader, min(count, max(full, 1))

    def advance(self, asked: int, done: int) -> bool:
        self.position.batches += done
        return self.position.batches == self.steps


def fits_on_device(batches: Arrays, devices: Devices) -> bool:
    if devices.kind == "CPU":
        return True
    leaves, device = leaves_of(batches.tensors), devices.names[0]
    if any(not isinstance(leaf, tf.Tensor) or leaf.dtype == tf.string for leaf in leaves):
        return False
    size = sum(resident.stored_bytes(leaf, device) for leaf in leaves) + batches.rows * tf.int64.size  # and the order
    # Workers must agree, since the two feeds make different calls.
    return not devices.all_reduce_max(size > RESIDENT_SHARE * min(map(tf_private.device_memory, devices.names)))


def streamed(batches: Arrays, devices: Devices, seed: int) -> Stream:
    """The same batches as `ArrayFeed` gives, of which each worker gathers its own rows."""
    gather = gatherer(batches.tensors)

    def open_pass(passes: int) -> tf.data.Dataset:
        order, size = shuffled(batches.rows, seed if batches.shuffle else None, passes), batches.batch_size
        if not batches.user_sharded:
            order, size = own_rows(order, size, devices)
        numbers = tf.data.Dataset.from_tensor_slices(order).batch(size, drop_remainder=len(order) % size == 0)
        return numbers.map(tf.autograph.experimental.do_not_convert(gather), 2).prefetch(2)

    return Stream.of(open_pass, sharded=devices.workers > 1, user_sharded=batches.user_sharded)
