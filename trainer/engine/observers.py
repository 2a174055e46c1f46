"""Those who are told what happens between blocks, and what they may see."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras
import tensorflow as tf

from trainer.compilation.plan import Plan, Savings
from trainer.devices import Devices
from trainer.engine.program import Block
from trainer.engine.progress import Logs, Progress, RunLength
from trainer.engine.timing import Timing


class Observer:
    """Told what happened, between blocks. It may raise to end the run."""

    def on_begin(self) -> None: ...
    def on_epoch_begin(self) -> None: ...
    def before_block(self) -> None: ...
    def after_block(self, block: Block) -> None: ...
    def on_validation_begin(self) -> None: ...
    def before_validation_block(self, step: int) -> None: ...
    def after_validation_block(self, step: int, logs: Callable[[], Logs]) -> None: ...
    def on_validation_end(self, logs: Logs) -> None: ...
    def on_epoch_end(self, logs: Logs) -> None: ...
    def on_end(self) -> None: ...
    def close(self) -> None: ...

    def on_trained(self) -> None:
        """The last epoch is over. An optimizer with EMA is about to overwrite the weights."""

    def at_rest(self, last: bool) -> None:
        """The state is one that a run can resume from. `last` says that no step will follow."""

    def max_block_steps(self, training: bool) -> float:
        """How many steps may run before this observer must be told."""
        return math.inf


class Observers:
    """Tells several, in turn."""

    def __init__(self, observers: Sequence[Observer] = ()) -> None:
        self._observers = list(observers)

    def join(self, latecomers: Sequence[Observer], missed: Sequence[str]) -> None:
        self._observers += latecomers
        for event in missed:
            Observers(latecomers).tell(event)

    def tell(self, event: str, *arguments: object) -> None:
        for observer in list(self._observers):
            getattr(observer, event)(*arguments)

    def max_block_steps(self, training: bool) -> float:
        return min((observer.max_block_steps(training) for observer in self._observers), default=math.inf)


class Gauges(NamedTuple):
    """Numbers that are kept in the step's variables."""

    learning_rate: float  # that the last update used
    loss_scale: float
    skipped_updates: int


@dataclass(frozen=True)
class Snapshot:
    """All that a report sees of the loop. What takes a read from a device is a function."""

    model: keras.Model
    optimizer: keras.Optimizer
    plan: Plan
    devices: Devices
    length: RunLength
    steps_per_pass: int | None
    batch_size: int
    has_short_batch: bool
    accumulation: int
    scales_loss: bool
    uses_cudnn: bool
    flops_per_example: float

    progress: Progress
    timing: Timing
    next_batch_is_short: bool
    rehearsal_seconds: float  # of compiling and checking outside the blocks
    traces: int
    rewrites: tuple[str, ...]  # of the plan, less any that a trace showed to fall back on every layer
    kernels: tuple[str, ...]  # the families that the step's trace uses
    savings: Savings
    dropped: tuple[str, ...]  # what a graph would do, and a pinned plan does not
    graph: tf.Graph | None  # of the step, once it is traced

    logs: Callable[[], Logs]  # the epoch's metrics so far
    gauges: Callable[[], Gauges]
    weights_are_finite: Callable[[], bool]

    @property
    def compile_seconds(self) -> float:
        return self.timing.compile_seconds + self.rehearsal_seconds

    @property
    def steps_per_epoch(self) -> int | None:
        return self.length.steps_per_epoch or self.steps_per_pass
