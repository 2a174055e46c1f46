"""Batches that arrive through `tf.data`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.aliases import Batch, Nest
from trainer.data.batches import Stream, blank, rows_of, steps_per_pass, without_autotuning
from trainer.devices import Devices, on_host
from trainer.errors import BadInput
from trainer.feeds.feed import Feed, Position
from trainer.feeds.prefetch import Prefetcher, can_prefetch
from trainer.feeds.shards import Shard, split

Upcoming = list[tf.experimental.Optional]  # the next batch: whole, or one part on each GPU


class StreamReader(NamedTuple):
    """What compiled code reads a stream with."""

    iterators: list[tf.data.Iterator]
    prefetched: bool  # there is one on each replica's device, with its rows; otherwise one on the host
    sharded: bool
    votes: bool  # the workers' shares are of unknown lengths, so they settle at each step whether the pass goes on

    def _places(self, devices: Devices) -> list[str]:
        return devices.names if self.prefetched else ["CPU:0"]

    def fetch(self, devices: Devices) -> Upcoming:
        upcoming = []
        for iterator, device in zip(self.iterators, self._places(devices), strict=True):
            with tf.device(device), tf.name_scope("input"):
                upcoming.append(iterator.get_next_as_optional())
        return upcoming

    def goes_on(self, upcoming: Upcoming, devices: Devices) -> tf.Tensor:
        with tf.device(self._places(devices)[0]):
            if not self.votes:
                return upcoming[0].has_value()
            # A share that has run out is padded, so it has a batch, of no rows.
            return devices.any_worker(rows_of(without_optionals(upcoming[0].get_value())))

    def shards(self, upcoming: Upcoming, devices: Devices) -> list[Shard]:
        if not self.prefetched:
            with on_host():
                return split(without_optionals(upcoming[0].get_value()), devices, self.sharded)
        shards = []
        for part, device in zip(upcoming, devices.names, strict=True):
            with tf.device(device):
                batch = part.get_value()
                shards.append(Shard(batch, rows_of(batch)))
        return shards


class StreamFeed(Feed):
    """A stream's batches, read through one iterator for each pass."""

    def __init__(self, stream: Stream, devices: Devices, seed: int, arrays: Batch | None = None) -> None:
        super().__init__(devices)
        self._stream, self._seed, self.arrays = stream, seed, arrays
        self.steps, self.restarts = steps_per_pass(stream, devices), stream.restarts
        self.user_sharded, self.sharded = stream.user_sharded, stream.sharded or stream.user_sharded
        self.endless = bool(devices.all_reduce_max(stream.endless)) if self.sharded else stream.endless
        # A worker whose share has run out joins the others' steps with batches of no rows.
        self._padded = self.sharded and not stream.endless and (self.steps is None or stream.steps != self.steps)
        self._prefetcher = Prefetcher(devices, self.sharded)
        self._iterator: Any = None
        self._reader: StreamReader | None = None
        self._opened = 0
        self._in_epoch = False
        # The sample came from the iterator, so it is the next batch to train on.
        self._holds_sample = False

    @functools.cached_property
    def _first(self) -> Batch:
        self.begin_epoch()
        first = self._next()
        if first is None:
            raise BadInput("The data has no batches. Check its filters, and that a generator is not used up.")
        self._holds_sample = True
        return first

    @property
    def sample(self) -> Batch:
        first = without_optionals(self._first)
        with on_host():
            return first if rows_of(first) else without_optionals(blank(self._element_spec, rows=1))

    @functools.cached_property
    def batch_rows(self) -> int:
        own = int(rows_of(without_optionals(self._first)))
        if not (rows := sum(self.devices.all_gather(own)) if self.sharded else own):
            raise BadInput("The data has no batches, or its first has no rows. Check its filters.")
        return rows

    @functools.cached_property
    def _element_spec(self) -> Nest:
        _ = self._first
        return self._current().element_spec

    @property
    def spec(self) -> Nest:
        return tf.nest.map_structure(lambda one: None if isinstance(one, tf.OptionalSpec) else one, self._element_spec)

    def preview(self) -> Iterator[Batch]:
        if not self._stream.in_memory:
            return super().preview()
        with on_host():
            return iter(without_autotuning(self._stream.open_pass(0)))

    def _current(self) -> tf.data.Iterator:
        if self._iterator is None:
            with on_host():
                dataset = self._stream.open_pass(self.position.passes)
                if self._padded:
                    nothing = tf.data.Dataset.from_tensors(blank(dataset.element_spec, rows=0))
                    dataset = dataset.concatenate(nothing.repeat())
                self._iterator, self._reader = iter(without_autotuning(dataset)), None
            self._opened += 1
        return self._iterator

    def _next(self) -> Batch | None:
        with on_host():
            return next(self._current(), None)

    def _reader_of(self, iterator: tf.data.Iterator) -> StreamReader:
        prefetched = self._stream.reads_ahead and can_prefetch(self._element_spec, self.devices)
        votes = self.sharded and self.steps is None and not self.endless
        return StreamReader(self._prefetcher(iterator) if prefetched else [iterator], prefetched, self.sharded, votes)

    def reader(self, count: float) -> tuple[StreamReader, Any]:
        if self._holds_sample:
            return self.rehearsal(1)
        iterator = self._current()
        self._reader = self._reader or self._reader_of(iterator)
        return self._reader, min(count, self.steps - self.position.batches) if self.steps else count

    def rehearsal(self, count: float) -> tuple[StreamReader, Any]:
        """The sample, again and again. It has the real iterator's spec, so it needs no trace of its own."""
        with on_host():
            variant = tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(self._first).repeat())
            iterator = iter(without_autotuning(tf.data.experimental.from_variant(variant, self._element_spec)))
        return self._reader_of(iterator), count

    def advance(self, asked: int, done: int) -> bool:
        self._holds_sample = False
        self.position.batches += done
        if self.position.batches == self.steps:
            # `Dataset.cache` keeps its contents only if it is read past its end.
            self._next()
        return done < asked or self.position.batches == self.steps

    def next_pass(self) -> None:
        super().next_pass()
        self._iterator, self._reader, self._holds_sample = None, None, False

    def seek(self, position: Position, before_reading: Callable[[], None] = lambda: None) -> None:
        """Read up to the position. An iterator's own checkpoint holds its buffers, and a generator has none."""
        if position.passes != self.position.passes:
            while self._stream.replays and self._opened < position.passes:
                self._iterator = None
                self._next()
            self.end_epoch(complete=False)
            self._iterator, self._holds_sample, self.position = None, False, Position(position.passes)
        if position.batches:
            self.begin_epoch()
        before_reading()
        for _ in range(position.batches - self._holds_sample):
            self._next()
        self._holds_sample &= not position.batches
        self.position = position

    def reset(self) -> None:
        if self._stream.hooks:
            self._stream.hooks.end(complete=True)
        self._in_epoch = False

    def begin_epoch(self) -> None:
        if self._stream.hooks and not self._in_epoch:
            self._stream.hooks.begin(self.position.passes, self._seed)
        self._in_epoch = True

    def end_epoch(self, complete: bool = True) -> None:
        if self._stream.hooks and self._in_epoch:
            self._stream.hooks.end(complete)
        self._in_epoch = False


def without_optionals(batch: Batch) -> Batch:
    """Keras sends a model's absent inputs through `tf.data` as empty optionals."""
    return tf.nest.map_structure(lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, batch)
