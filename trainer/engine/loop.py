"""The outer loop: epochs of blocks, with observers told in between."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer.compilation.plan import Plan
from trainer.engine.program import Block, Program
from trainer.engine.session import Session
from trainer.engine.timing import Timing
from trainer.feeds import Feed

# Long enough that Python's work between blocks does not count, short enough that a signal is soon heard.
BLOCK_SECONDS = 0.5
LONGEST_PINNED_BLOCK_SECONDS = 3.0


@dataclass(frozen=True)
class Schedule:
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


@dataclass
class Progress:
    epoch: int = 0
    step: int = 0
    step_in_epoch: int = 0
    stopped_early: bool = False
    awaiting_validation: dict[str, Any] | None = None  # the metrics of an epoch that is trained but not yet ended
    logs: dict[str, Any] = field(default_factory=dict)  # of the last epoch that ended


class Observer:
    """Told what happened, between blocks. It may raise to end the run."""

    loop: "Loop"

    def on_begin(self) -> None: ...
    def on_epoch_begin(self) -> None: ...
    def before_block(self) -> None: ...
    def after_block(self, block: Block) -> None: ...
    def on_validation_begin(self) -> None: ...
    def before_validation_block(self, step: int) -> None: ...
    def after_validation_block(self, step: int, logs: Callable[[], dict[str, Any]]) -> None: ...
    def on_validation_end(self, logs: dict[str, Any]) -> None: ...
    def on_epoch_end(self, logs: dict[str, Any]) -> None: ...
    def on_end(self) -> None: ...
    def close(self) -> None: ...

    def at_rest(self, last: bool) -> None:
        """The state is one that a run can resume from. `last` says that no step will follow."""

    def most_steps(self, training: bool) -> float:
        """How many steps may run before this observer must be told."""
        return math.inf


class Loop:
    def __init__(self, session: Session, plan: Plan, feed: Feed, validation: Feed | None, schedule: Schedule) -> None:
        self.session, self.plan, self.feed, self.validation, self.schedule = session, plan, feed, validation, schedule
        self.model, self.replicas = session.model, session.replicas
        self.program = session.program(plan, feed)
        self.progress = Progress()
        self.timing = Timing()
        self.observers: list[Observer] = []
        self.diverged = False
        self._step_seconds: dict[int, float] = {}  # by program; the same on every worker
        self._logs: dict[str, Any] | None = None

    def _tell(self, event: str, *arguments: Any) -> None:
        for observer in self.observers:
            getattr(observer, event)(*arguments)

    def logs(self) -> dict[str, Any]:
        """The epoch's metrics so far."""
        if self._logs is None:
            self._logs = self.program.logs()
        return self._logs

    def run(self, observers: Sequence[Observer]) -> None:
        self.observers = list(observers)
        for observer in observers:
            observer.loop = self
        self.model.stop_training = False
        try:
            self._tell("on_begin")
            # A run that ended inside an epoch was saved before it validated, so that epoch is ended again.
            if self.progress.step_in_epoch and self._is_over():
                self._epoch()
            while not self._is_over():
                self._epoch()
            if self.progress.step and self.model.optimizer is not None and not self.diverged:
                self.model.optimizer.finalize_variable_values(self.model.trainable_weights)
            self._tell("on_end")
        finally:
            self.feed.end_epoch()
            self._tell("close")

    def _is_over(self) -> bool:
        progress, schedule = self.progress, self.schedule
        out_of_epochs = schedule.epochs is not None and progress.epoch >= schedule.epochs
        return out_of_epochs or self._steps_left() <= 0 or progress.stopped_early or self.diverged

    def _steps_left(self) -> float:
        return (self.schedule.steps or math.inf) - self.progress.step

    def _epoch(self) -> None:
        progress = self.progress
        if not progress.step_in_epoch:
            self.model.reset_metrics()
        self.feed.begin_epoch()
        self._tell("on_epoch_begin")
        self.session.state.settle()
        self.replicas.push()
        complete = progress.awaiting_validation is not None or self._train_and_pull()
        if not progress.step_in_epoch:
            warnings.warn(f"The data ran out in epoch {progress.epoch + 1}, so training stops.", stacklevel=1)
            progress.stopped_early = True
            return
        if self.diverged and not self.model.stop_training:
            return
        logs = dict(progress.awaiting_validation or self.logs())
        if complete:
            progress.awaiting_validation = dict(logs)
        else:
            self._rest(last=True)
        self.feed.end_epoch()
        if self.validation and (self.schedule.validates_after(progress.epoch) or not self._steps_left()):
            logs |= {f"val_{name}": value for name, value in self.evaluate(self.validation).items()}
        self._tell("on_epoch_end", logs)
        progress.logs, progress.awaiting_validation = logs, None
        progress.stopped_early |= bool(self.session.devices.most(self.model.stop_training))
        if complete:
            progress.epoch, progress.step_in_epoch = progress.epoch + 1, 0
            self._rest(last=self._is_over())

    def _train_and_pull(self) -> bool:
        """The user's model gets what the replicas learnt, also when training is cut short."""
        try:
            complete = not self._is_over() and self._train()
        except BaseException:
            # Pulling is a collective, in which other workers would not join.
            if self.session.devices.workers == 1:
                self.replicas.pull()
            raise
        self.replicas.pull()
        return complete

    def _rest(self, last: bool) -> None:
        if not self.diverged:
            self._tell("at_rest", last)

    def _train(self) -> bool:
        """Returns whether the epoch ran to its end."""
        progress, feed, accumulation = self.progress, self.feed, self.session.accumulation
        per_epoch = self.schedule.steps_per_epoch or math.inf
        self.program.step.start_at(progress.step_in_epoch)
        while True:
            self._tell("before_block")
            most = min(self._steps_left(), per_epoch - progress.step_in_epoch, self._block_steps(self.program))
            mid_pass = feed.position.batches > 0
            block, pass_over = self._block(self.program, feed, most, progress.step_in_epoch)
            progress.step += block.steps
            progress.step_in_epoch += block.steps
            if pass_over:
                feed.next_pass()
            complete = pass_over or progress.step_in_epoch == per_epoch
            pending = progress.step_in_epoch % accumulation
            if block.healthy and pending and (complete or not self._steps_left()):
                block.healthy = bool(self.program.flush())
            self.diverged, self._logs = not block.healthy, None
            if self.session.devices.workers > 1:
                # Reading metrics is a collective, so it cannot be left to an observer that only the chief has.
                self.logs()
            if block.steps:
                self._tell("after_block", block)
                self.timing.add(block)
            elif mid_pass and not progress.step_in_epoch:
                # The last epoch ended exactly with the data, which only reading on could show.
                continue
            if complete or self.diverged or not self._steps_left():
                return complete
            if self.session.devices.most(self.model.stop_training):
                if pending:
                    self.program.flush()
                progress.stopped_early = True
                return False
            if not pending:
                self._rest(last=False)
            if self.diverged:
                return False

    def _block_steps(self, program: Program, training: bool = True) -> float:
        pinned = self.plan.steps_per_execution
        seconds = LONGEST_PINNED_BLOCK_SECONDS if pinned else BLOCK_SECONDS
        # The first timed block is short, since nothing says yet how long a step takes.
        timed = max(int(seconds / self._step_seconds[id(program)]), 1) if id(program) in self._step_seconds else 2
        return min([timed, *(observer.most_steps(training) for observer in self.observers)])

    def _block(self, program: Program, feed: Feed, most: float, done: int) -> tuple[Block, bool]:
        if pinned := self.plan.steps_per_execution:
            most = min(most, pinned - done % pinned)
        accumulation = program.step.accumulation
        if most > accumulation:
            # End on an update, where a checkpoint can be taken.
            most -= (done + most) % accumulation
        reader, count = feed.reader(int(most))
        # A call that compiles runs one step, so that the time of compiling stays apart from that of steps.
        count = count if program.is_warm(reader) else 1
        block = program.run(reader, count)
        step_seconds = self.session.devices.most(block.seconds / max(block.steps, 1))
        if block.steps and not self.session.devices.most(bool(block.compiled)):
            self._step_seconds[id(program)] = step_seconds
        return block, feed.advance(count, block.steps) and block.healthy

    def evaluate(self, feed: Feed) -> dict[str, Any]:
        program = self.session.program(self.plan, feed, training=False)
        self.model.stop_evaluating = False
        self._tell("on_validation_begin")
        self.model.reset_metrics()
        self.replicas.push()
        feed.begin_epoch()
        limit, done, over = self.schedule.validation_steps or math.inf, 0, False
        while not over and done < limit and not self.session.devices.most(self.model.stop_evaluating):
            self._tell("before_validation_block", done)
            block, over = self._block(program, feed, min(limit - done, self._block_steps(program, False)), done)
            done += block.steps
            if block.steps:
                self._tell("after_validation_block", done, program.logs)
        if over or feed.restarts:
            feed.next_pass()
        feed.end_epoch()
        if not done:
            warnings.warn("The validation data ran out, so this epoch has no validation metrics.", stacklevel=1)
        logs = program.logs() if done else {}
        self._tell("on_validation_end", logs)
        return logs
