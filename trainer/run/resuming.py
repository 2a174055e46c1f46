"""What a checkpoint holds of a run, when one is taken, and going on from it."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict

import keras
import numpy as np

from trainer.aliases import Record
from trainer.config.schema import Config
from trainer.engine import identity
from trainer.engine.callbacks import Callbacks
from trainer.engine.loop import Loop
from trainer.engine.observers import Observer
from trainer.engine.progress import Progress
from trainer.engine.state import State
from trainer.engine.timing import Timing
from trainer.errors import BadInput
from trainer.feeds import Position
from trainer.models.frozen_base import frozen_base
from trainer.run import calls, description, memories
from trainer.run.job import Job
from trainer.storage import checkpoints
from trainer.storage.checkpoints import Checkpoint
from trainer.storage.run_folder import RunFolder

TIMING_SAMPLES = 256
# Fewer frozen values take no time to write, and are safer with a copy in each checkpoint.
LEAST_FROZEN_VALUES = 2**24


def _named(state: State, config: Config) -> dict[str, keras.Variable]:
    """The variables that a checkpoint stores."""
    base = set(map(id, frozen_base(config, state.model)))
    every = {f"{group}/{index}": one for group, members in state.groups().items() for index, one in enumerate(members)}
    return {name: one for name, one in every.items() if id(one) not in base}


def _base_digest(config: Config, model: keras.Model) -> str | None:
    """Stands in a checkpoint for the weights that it leaves out."""
    base = frozen_base(config, model)
    return identity.of_variables(base) if base else None


def _large_frozen(state: State, named: dict[str, keras.Variable]) -> Record | None:
    """Says which of the variables are stored once, for all checkpoints."""
    unchanging = {id(one) for one in state.model.non_trainable_weights if state.probe.only_reads(one)}
    frozen = {name: one for name, one in named.items() if id(one) in unchanging}
    if sum(math.prod(one.shape) for one in frozen.values()) < LEAST_FROZEN_VALUES:
        return None
    return {"names": list(frozen), "digest": identity.digest([*frozen, identity.of_variables(frozen.values())])}


class Keeper:
    """Puts a run into a checkpoint, and takes it out again. It is made before any hook has run."""

    def __init__(
        self, config: Config, job: Job, folder: RunFolder, place: calls.Place, loop: Loop, callbacks: Callbacks
    ) -> None:
        self._config, self._folder, self.place, self._loop, self._callbacks = config, folder, place, loop, callbacks
        self._of_callbacks = memories.CallbackMemory(callbacks.list.callbacks)
        self._of_data, self._hooked = memories.watch_data(job), memories.HookedSettings(job.model)
        self._hooked_changes: list = []
        self.described: Record = {}

    def trace(self) -> None:
        """Builds the session, and notes what it was built from."""
        ready, call = self._loop.ready, self.place.call
        self._hooked_changes = self._hooked.changes()
        _ = ready.session
        self.described = ready.feed.devices.from_chief(description.of_session(self._config, ready))
        if not (self.place.checkpoint or self._config.model):
            start = self._start()
            call.weights, call.first_batch = call.weights or start.weights, call.first_batch or start.first_batch

    def _start(self, call: calls.Call | None = None) -> calls.Call:
        ready = self._loop.ready
        weights = (call or self.place.call).weights or identity.of_weights(ready.model)
        first_batch = identity.of_tensors(ready.feed.sample) if ready.feed.arrays is None else None
        return calls.Call({}, *ready.feed.devices.from_chief([weights, first_batch]))

    def begin(self) -> None:
        """After `on_train_begin`. Raises, with nothing changed, if the checkpoint is another run's."""
        self._of_callbacks.watch()
        loop, checkpoint = self._loop, self.place.checkpoint
        loop.progress.step = loop.progress.first_step = self.place.first_step
        if checkpoint is None:
            return
        record = checkpoint.record
        with self._hooked.applied_unless_refused(record.get("hooked", [])):
            self.trace()
            self._check_fits(checkpoint)
        for name, variable in _named(loop.ready.session.state, self._config).items():
            if name in checkpoint.tensors:
                variable.assign(checkpoint.tensors.pop(name))
        loop.ready.session.state.settle()
        loop.ready.session.replicas.push()
        loop.progress, loop.timing = Progress(**record["progress"]), Timing(**record["timing"])
        # A run that stopped early stays stopped, unless it is given a new length.
        loop.progress.stopped_early &= record["length"] == [loop.length.epochs, loop.length.steps]
        self._seek(record)
        goes_on = not calls.has_ended(record, loop.length)
        self._callbacks.not_begun = self._of_callbacks.recall(
            record["callbacks"], goes_on and loop.feed.devices.is_chief
        )
        loop.resume()

    def _seek(self, record: Record) -> None:
        def recall_data() -> None:
            self._of_data.recall(record.get("data", {"attributes": {}}))

        self._loop.feed.seek(Position(**record["position"]), before_reading=recall_data)
        if not self._loop.progress.epoch_has_steps or self._loop.progress.epoch_is_trained:
            self._loop.feed.end_epoch(complete=False)

    def _check_fits(self, checkpoint: Checkpoint) -> None:
        folder, place = self._folder, self.place
        if part := description.difference(checkpoint.record["identity"], self.described):
            raise calls.another(part, folder, changed_by_hooks=len(self._callbacks.list.callbacks) > 1)
        if place.must_start_as:
            calls.check_start(place, self._start(place.must_start_as), folder)
        config, state = self._config, self._loop.ready.session.state
        if checkpoint.record.get("base") != _base_digest(config, state.model):
            raise BadInput(
                f"The weights of {config.train.initial_weights or config.model['name']} have changed since this run "
                "began, and its LoRA checkpoint fits only the earlier ones. Restore those, or choose another run_dir."
            )
        expected = {name: tuple(variable.shape) for name, variable in self._to_restore(checkpoint).items()}
        if "calls" not in checkpoint.record:  # the first release stored only what Keras tracks
            expected = {name: shape for name, shape in expected.items() if not name.startswith("other/")}
        stored = {name: np.shape(value) for name, value in checkpoint.tensors.items()}
        if odd := sorted({name for name, _ in expected.items() ^ stored.items()}):
            raise BadInput(
                f"The checkpoint in {folder.path} does not fit this run at {odd[0]}. Choose another run_dir."
            )

    def _to_restore(self, checkpoint: Checkpoint) -> dict[str, keras.Variable]:
        """Adds the frozen weights to the checkpoint, unless the script has loaded the very same ones again."""
        state = self._loop.ready.session.state
        named, frozen = _named(state, self._config), checkpoint.record.get("frozen")
        if frozen and frozen == _large_frozen(state, named):
            return {name: one for name, one in named.items() if name not in frozen["names"]}
        if frozen:
            checkpoint.tensors |= checkpoints.load_frozen(self._folder.checkpoints, frozen["digest"])
        return named

    def checkpoint(self, choice: Record) -> Checkpoint:
        loop = self._loop
        named = _named(loop.session.state, self._config)
        record: Record = self.place.record() | {
            "identity": self.described,
            "base": _base_digest(self._config, loop.model),
            "frozen": _large_frozen(loop.session.state, named),
            "hooked": self._hooked_changes,
            "seed": loop.ready.seed,
            "choice": choice | {"trials": []},
            "progress": asdict(loop.progress),
            "length": [loop.length.epochs, loop.length.steps],
            "position": asdict(loop.feed.position),
            "timing": asdict(loop.timing.thinned(TIMING_SAMPLES)),
            "callbacks": self._of_callbacks.memory(),
            "data": self._of_data.memory(),
        }
        return Checkpoint(named, record)


class Checkpointer(Observer):
    """Runs on every worker, since they save together. Only the chief has a folder to write to."""

    def __init__(
        self, config: Config, loop: Loop, folder: RunFolder | None, checkpoint: Callable[[], Checkpoint]
    ) -> None:
        self._config, self._folder, self._checkpoint = config.checkpoint, folder, checkpoint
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
        loop, start = self._loop, time.monotonic()
        loop.pull()
        # A model's own train step makes its updates unguarded, and any update can overflow.
        loop.diverged |= not loop.session.state.is_finite()
        if self._folder and not loop.diverged:
            checkpoints.save(self._folder.checkpoints, loop.progress.step, self._checkpoint(), self._config.keep)
        self._saved_step, self._saved_at = loop.progress.step, time.monotonic()
        self.seconds += self._saved_at - start
