"""Cutting training into blocks, and what the workers must agree on to cut it alike."""

import keras

from trainer.devices import Devices
from trainer.engine.program import Block, Program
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


class BlockRunner:
    """Runs a program over a feed, a block at a time, and sizes each block by the one before."""

    def __init__(self, program: Program, feed: Feed, pinned_steps: int | None, agreement: Agreement) -> None:
        self.program, self.feed = program, feed
        self._pinned, self._agreement = pinned_steps, agreement
        self._step_seconds: float | None = None

    def run(self, max_steps: float, done: int) -> tuple[Block, bool]:
        """The block that follows `done` steps of an epoch, and whether it ended the pass over the data."""
        reader, count = self.feed.reader(self._steps(max_steps, done))
        # A call that compiles runs one step, so that the time of compiling stays apart from that of steps.
        count = count if self.program.is_warm(reader) else 1
        block = self.program.run(reader, count)
        self._step_seconds = self._agreement.step_seconds(block) or self._step_seconds
        return block, self.feed.advance(count, block.steps) and block.healthy

    def _steps(self, max_steps: float, done: int) -> int:
        seconds = MAX_PINNED_BLOCK_SECONDS if self._pinned else BLOCK_SECONDS
        steps = min(max_steps, max(int(seconds / self._step_seconds), 1) if self._step_seconds else UNTIMED_BLOCK_STEPS)
        if self._pinned:
            steps = min(steps, self._pinned - done % self._pinned)
        accumulation = self.program.step.accumulation
        if self._agreement.one_update_per_call(self.program):
            steps = min(steps, accumulation.steps - done % accumulation.steps)
        return accumulation.ending_on_an_update(int(steps), done)
