"""Batches that arrive through `tf.data`."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainer.devices import Devices
from trainer.engine.batches import Shard, map_present, rows_of, shard_bounds
from trainer.engine.feed import Feed, Position
from trainer.errors import BadInput


class StreamFeed(Feed):
    """`open_pass(n)` gives the batches of pass `n`. With `replay`, it is always the same dataset, whose order depends
    on how often it was iterated."""

    def __init__(
        self,
        open_pass: Callable[[int], tf.data.Dataset],
        steps: int | None,
        devices: Devices,
        hooks: Any = None,
        replay: bool = False,
        prefetch_to: str | None = None,
    ) -> None:
        super().__init__(devices)
        self.steps = steps
        self._open_pass, self._hooks, self._replay, self._prefetch_to = open_pass, hooks, replay, prefetch_to
        self._iterator: Any = None
        self._opened = 0
        self._in_epoch = False
        # The sample came from the iterator, so it is the next batch to train on.
        self._holds_sample = False

    @functools.cached_property
    def _first(self) -> Any:
        self.begin_epoch()
        first = next(self._current(), None)
        if first is None:
            raise BadInput("The data has no batches. Check its filters, and that a generator is not used up.")
        self._holds_sample = True
        return first

    @property
    def sample(self) -> Any:
        return without_optionals(self._first)

    @functools.cached_property
    def _element_spec(self) -> Any:
        _ = self._first
        return self._current().element_spec

    @property
    def spec(self) -> Any:
        return tf.nest.map_structure(lambda one: None if isinstance(one, tf.OptionalSpec) else one, self._element_spec)

    def _iterate(self, dataset: tf.data.Dataset) -> Any:
        # With autotuning on, dropping an iterator waits for the tuner's thread, which can sleep for a minute.
        # Without it, AUTOTUNE means as many parallel calls as there are cores.
        options = tf.data.Options()
        options.autotune.enabled = False
        dataset = dataset.with_options(options)
        if self._prefetch_to:
            dataset = dataset.apply(tf.data.experimental.prefetch_to_device(self._prefetch_to, 2))
        return iter(dataset)

    def _current(self) -> Any:
        if self._iterator is None:
            self._iterator = self._iterate(self._open_pass(self.position.passes))
            self._opened += 1
        return self._iterator

    def _repeating_sample(self) -> Any:
        """It has the real iterator's spec, so it needs no trace of its own."""
        spec, once = self._element_spec, tf.data.Dataset.from_tensors(self._first)
        variant = tf.data.experimental.to_variant(once.repeat())
        return self._iterate(tf.data.experimental.from_variant(variant, spec))

    def reader(self, count: int) -> tuple[Any, int]:
        if self._holds_sample:
            return self._repeating_sample(), 1
        return self._current(), min(count, self.steps - self.position.batches) if self.steps else count

    def rehearsal(self, count: int) -> tuple[Any, int]:
        return self._repeating_sample(), count

    def advance(self, asked: int, done: int) -> bool:
        self._holds_sample = False
        self.position.batches += done
        if self.position.batches == self.steps:
            # `Dataset.cache` keeps its contents only if it is read past its end.
            next(self._current(), None)
        return done < asked or self.position.batches == self.steps

    def next_pass(self) -> None:
        super().next_pass()
        self._iterator, self._holds_sample = None, False

    def seek(self, position: Position) -> None:
        """Read up to the position. An iterator's own checkpoint holds its buffers, and a generator has none."""
        if position.passes != self.position.passes:
            while self._replay and self._opened < position.passes:
                self._iterator = None
                next(self._current(), None)
            self.end_epoch()
            self._iterator, self._holds_sample, self.position = None, False, Position(position.passes)
        self.begin_epoch()
        for _ in range(position.batches - self._holds_sample):
            next(self._current())
        self._holds_sample &= not position.batches
        self.position = position

    def begin_epoch(self) -> None:
        if self._hooks and not self._in_epoch:
            self._hooks.begin(self.position.passes)
        self._in_epoch = True

    def end_epoch(self) -> None:
        if self._hooks and self._in_epoch:
            self._hooks.end()
        self._in_epoch = False


def without_optionals(batch: Any) -> Any:
    """Keras sends a model's absent inputs through `tf.data` as empty optionals."""
    return tf.nest.map_structure(lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, batch)


def split(batch: Any, devices: Devices) -> list[Shard]:
    rows = rows_of(batch)
    if devices.replicas == 1:
        return [Shard(batch, rows)]

    def cut(first: Any, count: Any) -> Any:
        return map_present(lambda leaf: leaf[first : first + count], batch)

    return [Shard(cut(first, count), own) for first, count, own in shard_bounds(rows, devices)]
