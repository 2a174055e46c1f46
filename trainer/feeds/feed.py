"""What every feed does."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from trainer.aliases import Batch, Nest
from trainer.data.batches import map_present, rows_of
from trainer.devices import Devices, on_host

PREVIEW_BATCHES = 16  # at a time


@dataclass
class Position:
    """Where in the data the next batch is."""

    passes: int = 0  # completed passes over the data
    batches: int = 0  # of the current pass


class Feed(ABC):
    """Hands out readers, which compiled code takes batches from, and knows how far through the data training is."""

    steps: int | None  # batches in a pass, if known
    spec: Nest  # of a batch
    endless = False
    restarts = True  # a generator does not: it can only go on
    has_short_batch = False  # for which a graph is traced apart
    sharded = False  # a batch holds this worker's rows alone
    user_sharded = False  # and the user's data function chose them
    arrays: Batch | None = None  # all of the data, if it is in memory

    def __init__(self, devices: Devices) -> None:
        self.devices = devices
        self.position = Position()

    @property
    @abstractmethod
    def sample(self) -> Batch:
        """A batch to build and tune on, on the host. Looking at it uses up nothing."""

    @property
    def batch_rows(self) -> int:
        """Over all workers."""
        return int(rows_of(self.sample))

    @functools.cached_property
    def signature(self) -> str:
        """Feeds that have the same one can share a compiled program."""
        return repr(self.spec)

    @property
    def next_is_short(self) -> bool:
        return self.has_short_batch and self.position.batches + 1 == self.steps

    def last_read(self) -> Batch | None:
        """The batch before the position, if it can be had again."""
        return None

    def preview(self) -> Iterator[Batch]:
        """As much of the data as can be looked at cheaply, and without using it up."""
        if self.arrays is None:
            yield self.sample
            return
        rows = PREVIEW_BATCHES * self.batch_rows
        for start in range(0, rows_of(self.arrays), rows):
            with on_host():
                part = map_present(lambda array, start=start: array[start : start + rows], self.arrays)
            yield part

    @abstractmethod
    def reader(self, count: float) -> tuple[Any, Any]:
        """A reader at the current position, and how many of `count` batches to ask of it."""

    @abstractmethod
    def rehearsal(self, count: float) -> tuple[Any, Any]:
        """As `reader`, for batches that do not count."""

    @abstractmethod
    def advance(self, asked: int, done: int) -> bool:
        """Note how many batches were read. Returns whether the pass is over."""

    def seek(self, position: Position, before_reading: Callable[[], None] = lambda: None) -> None:
        self.position = position

    def next_pass(self) -> None:
        self.position = Position(self.position.passes + 1)

    def reset(self) -> None:  # noqa: B027
        """For sources with hooks of their own, before training or validating begins."""

    def begin_epoch(self) -> None:  # noqa: B027
        """For sources with hooks of their own."""

    def end_epoch(self, complete: bool = True) -> None:  # noqa: B027
        """For sources with hooks of their own."""
