"""Cutting training into blocks, and what the workers must agree on to cut it alike."""

import keras

from trainer.compilation.plan import Plan
from trainer.devices import Devices
from trainer.engine.program import Block, Program, Reader
from trainer.engine.session import Session
from trainer.feeds import Feed

# Long enough that Python's work between blocks does not count, short enough that a signal is soon heard.
BLOCK_SECONDS = 0.5
MAX_PINNED_BLOCK_SECONDS = 3.0
UNTIMED_BLOCK_STEPS = 2  # while nothing says how long a step takes


class Agreement:
    """What one worker may see otherwise than another. All must take the same branches, or their collectives cross."""

    def __init__(self, model: keras.Model, devices: Devices) -> None:
        self._model, self._devices = model, devices
        self.alone = devices.workers == 1

    def stop_training(self) -> bool:
        return bool(self._devices.all_reduce_max(self._model.stop_training))

    def stop_evaluating(self) -> bool:
        return bool(self._devices.all_reduce_max(self._model.stop_evaluating))

    def one_update_per_call(self, program: Program) -> bool:
        """Within a call, a collective takes tensors of one shape only."""
        devices = self._devices
        return devices.sums_by_collectives and bool(devices.all_reduce_max(program.step.sums_varying_slices))

    def step_seconds(self, block: Block) -> float | None:
        """The slowest worker's, if the block shows it: none may have compiled."""
        seconds = self._devices.all_reduce_max(block.seconds / max(block.steps, 1))
        return seconds if block.steps and not self._devices.all_reduce_max(bool(block.compiled)) else None


class Planner:
    """Says which program runs the next block. This one always takes the same plan; the tuner tries others."""

    def __init__(self, session: Session, plan: Plan) -> None:
        self.session, self.plan = session, plan

    @property
    def rehearsal_seconds(self) -> float:
        """Of compiling and checking outside the blocks."""
        return 0.0

    def program_for(self, feed: Feed, reader: Reader, training: bool) -> Program:
        """Asked between updates only."""
        return self.session.program(self.plan, feed, training)

    def block_seconds(self, training: bool) -> float:
        return MAX_PINNED_BLOCK_SECONDS if self.plan.steps_per_execution else BLOCK_SECONDS

    def observe(self, program: Program, block: Block, short: bool) -> None:
        """`short` says that the block was a pass's short last batch."""

    def close(self, stopped_early: bool) -> None:
        """No more blocks will come."""


class BlockRunner:
    """Runs a feed through the programs that a planner picks, a block at a time, each sized by the one before."""

    def __init__(self, planner: Planner, feed: Feed, training: bool) -> None:
        session = planner.session
        self.planner, self.feed, self._training = planner, feed, training
        self.program = session.program(planner.plan, feed, training)  # of the last block
        self._agreement = Agreement(session.model, session.devices)
        self._step_seconds: float | None = None
        self._has_run = False

    def run(self, max_steps: float, done: int) -> tuple[Block, bool]:
        """The block that follows `done` steps of an epoch, and whether it ended the pass over the data."""
        (reader, count), short = self.feed.reader(max_steps), self.feed.next_is_short
        # Each program sums the batches of an update by itself.
        if not (self._has_run and self.program.step.accumulation.is_between_updates(done)):
            self.program = self.planner.program_for(self.feed, reader, self._training)
            self.program.step.accumulation.start_at(done)
        # A call that compiles runs one step, so that the time of compiling stays apart from that of steps.
        count = min(count, self._steps(max_steps, done)) if self.program.is_warm(reader) else 1
        block, self._has_run = self.program.run(reader, count), True
        if not short:
            self._step_seconds = self._agreement.step_seconds(block) or self._step_seconds
        self.planner.observe(self.program, block, short)
        return block, self.feed.advance(count, block.steps) and block.healthy

    def _steps(self, max_steps: float, done: int) -> int:
        seconds, pinned = self.planner.block_seconds(self._training), self.planner.plan.steps_per_execution
        steps = min(max_steps, max(int(seconds / self._step_seconds), 1) if self._step_seconds else UNTIMED_BLOCK_STEPS)
        if pinned:
            steps = min(steps, pinned - done % pinned)
        accumulation = self.program.step.accumulation
        if self._agreement.one_update_per_call(self.program):
            steps = min(steps, accumulation.steps - done % accumulation.steps)
        return accumulation.ending_on_an_update(int(steps), done)
