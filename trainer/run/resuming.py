"""What a checkpoint holds of a run, when one is taken, and going on from it."""

import math
import time
from dataclasses import asdict

import keras
import numpy as np

from trainer.aliases import Json, Record
from trainer.config import schema
from trainer.devices import Devices
from trainer.engine import identity
from trainer.engine.callbacks import Callbacks
from trainer.engine.loop import Loop
from trainer.engine.observers import Observer
from trainer.engine.progress import Progress
from trainer.engine.session import Session
from trainer.engine.state import State
from trainer.engine.timing import Timing
from trainer.errors import BadInput
from trainer.feeds import Feed, Position
from trainer.storage import checkpoints
from trainer.storage.checkpoints import Checkpoint
from trainer.storage.run_folder import RunFolder

TIMING_SAMPLES = 256


def _named(state: State) -> dict[str, keras.Variable]:
    return {f"{group}/{index}": one for group, members in state.groups().items() for index, one in enumerate(members)}


def _learning_rates(state: State) -> list[Json]:
    rates = [optimizer.get_config().get("learning_rate") for optimizer in state.optimizers]
    return [rate["class_name"] if isinstance(rate, dict) else rate for rate in rates]


def newest_checkpoint(folder: RunFolder | None, devices: Devices) -> Checkpoint | None:
    checkpoint = checkpoints.load_newest(folder.checkpoints) if folder else None
    if not devices.agree(checkpoint and checkpoint.record["progress"]["step"]):
        raise BadInput("The workers see different checkpoints. Put run_dir on a file system that they share.")
    return checkpoint


def describe(session: Session, feed: Feed) -> Record:
    """What must stay the same for a checkpoint to mean anything."""
    return {
        "model": identity.of_model(session.model),
        "optimizer": identity.of_optimizers(session.state.optimizers),
        "learning rate": _learning_rates(session.state),
        "data or batch size": identity.of_data(feed),
    }


def check_fits(checkpoint: Checkpoint, described: Record, session: Session, folder: RunFolder) -> None:
    record = checkpoint.record
    for part, value in described.items():
        # A model that is still in memory has the rate that its callbacks left it.
        if value != record["identity"][part] and not (part == "learning rate" and value == record["learning_rates"]):
            raise BadInput(f"{folder.path} holds a run with another {part}. Choose another run_dir.")
    expected = {name: tuple(variable.shape) for name, variable in _named(session.state).items()}
    stored = {name: np.shape(value) for name, value in checkpoint.tensors.items()}
    if odd := sorted({name for name, _ in expected.items() ^ stored.items()}):
        raise BadInput(f"The checkpoint in {folder.path} does not fit this run at {odd[0]}. Choose another run_dir.")


def restore(checkpoint: Checkpoint, loop: Loop, callbacks: Callbacks) -> None:
    record = checkpoint.record
    for name, variable in _named(loop.session.state).items():
        variable.assign(checkpoint.tensors.pop(name))
    loop.replicas.push()
    loop.progress = Progress(**record["progress"])
    # A run that stopped early stays stopped, unless it is given a new length.
    loop.progress.stopped_early &= record["length"] == [loop.length.epochs, loop.length.steps]
    loop.timing = Timing(**record["timing"])
    loop.feed.seek(Position(**record["position"]))
    callbacks.recall(record["callbacks"])


class Checkpointer(Observer):
    """Runs on every worker, since they save together. Only the chief has a folder to write to."""

    def __init__(
        self,
        config: schema.Checkpoint,
        loop: Loop,
        folder: RunFolder | None,
        callbacks: Callbacks,
        constants: Record,
    ) -> None:
        self._config, self._folder, self._callbacks, self._constants = config, folder, callbacks, constants
        self._loop, self.seconds = loop, 0.0

    def on_begin(self) -> None:
        self._saved_step, self._saved_at = self._loop.progress.step, time.monotonic()

    def max_block_steps(self, training: bool) -> float:
        every = self._config.every_steps
        return every - self._loop.progress.step % every if every and training else math.inf

    def at_rest(self, last: bool) -> None:
        every = self._config.every_steps
        by_steps = every is not None and self._loop.progress.step // every > self._saved_step // every
        by_time = time.monotonic() - self._saved_at >= self._config.every_seconds
        if last or by_steps or self._loop.session.devices.all_reduce_max(by_time):
            self.save()

    def save(self) -> None:
        loop, state, start = self._loop, self._loop.session.state, time.monotonic()
        loop.replicas.pull()
        # A model's own train step makes its updates unguarded, and any update can overflow.
        loop.diverged |= not state.is_finite()
        if self._folder and not loop.diverged:
            record = self._constants | {
                "progress": asdict(loop.progress),
                "length": [loop.length.epochs, loop.length.steps],
                "position": asdict(loop.feed.position),
                "timing": asdict(loop.timing.thinned(TIMING_SAMPLES)),
                "learning_rates": _learning_rates(state),
                "callbacks": self._callbacks.memory(),
            }
            checkpoint = Checkpoint(_named(state), record)
            checkpoints.save(self._folder.checkpoints, loop.progress.step, checkpoint, self._config.keep)
        self._saved_step, self._saved_at = loop.progress.step, time.monotonic()
        self.seconds += self._saved_at - start
