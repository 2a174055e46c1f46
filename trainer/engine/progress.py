"""How long a run is, and how far it has come."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

Logs = dict[str, Any]  # metrics by Keras's names: floats, or arrays


@dataclass(frozen=True)
class RunLength:
    """How many epochs and steps to train, and when and how long to validate."""

    epochs: int | None
    steps: int | None = None  # in all; whichever of the two comes first ends the run
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    validation_freq: int | Sequence[int] = 1

    def validates_after(self, epoch: int) -> bool:
        every = self.validation_freq
        return (epoch + 1) % every == 0 if isinstance(every, int) else epoch + 1 in every

    def planned_steps(self, per_pass: int | None, first_epoch: int = 0) -> int | None:
        per_epoch = self.steps_per_epoch or per_pass
        by_epochs = per_epoch * max(self.epochs - first_epoch, 0) if per_epoch and self.epochs is not None else None
        return min((steps for steps in (by_epochs, self.steps) if steps is not None), default=None)

    def steps_left(self, progress: Progress) -> float:
        return (self.steps or math.inf) - (progress.step - progress.first_step)

    def steps_left_in_epoch(self, progress: Progress) -> float:
        return (self.steps_per_epoch or math.inf) - progress.step_in_epoch

    def is_reached(self, progress: Progress) -> bool:
        return (self.epochs is not None and progress.epoch >= self.epochs) or self.steps_left(progress) <= 0


@dataclass
class Progress:
    """Where training stands. A checkpoint stores it, so this is also where a resumed run finds its way back in."""

    epoch: int = 0
    step: int = 0
    first_step: int = 0  # where this call of `fit` began, in a folder that earlier calls trained in
    step_in_epoch: int = 0
    stopped_early: bool = False
    awaiting_validation: Logs | None = None  # the metrics of an epoch that is trained but not yet ended
    logs: Logs = field(default_factory=dict)  # of the last epoch that ended

    @property
    def epoch_has_steps(self) -> bool:
        """At an epoch's beginning, this means that it is being resumed."""
        return self.step_in_epoch > 0

    @property
    def epoch_is_trained(self) -> bool:
        return self.awaiting_validation is not None

    def epochs(self, is_over: Callable[[], bool]) -> Iterator[None]:
        """A turn for each epoch to run. A run that ended inside one was saved before it validated, so gets that too."""
        if self.epoch_has_steps and is_over():
            yield
        while not is_over():
            yield

    def add_steps(self, steps: int) -> None:
        self.step += steps
        self.step_in_epoch += steps

    def end_training(self, logs: Callable[[], Logs], complete: bool) -> Logs:
        """The epoch's training metrics. They are kept, since validating resets them, and the run may stop in it."""
        found = dict(self.awaiting_validation or logs())
        self.awaiting_validation = dict(found) if complete else None
        return found

    def end_epoch(self, logs: Logs, complete: bool) -> None:
        self.logs, self.awaiting_validation = logs, None
        if complete:
            self.epoch, self.step_in_epoch = self.epoch + 1, 0
