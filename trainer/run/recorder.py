"""All that a run writes to its folder, and reads from it."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict

from trainer.aliases import Record
from trainer.config.presets import uses_preset
from trainer.config.schema import Config
from trainer.diagnostics.profiler import Profiler
from trainer.engine import identity
from trainer.engine.callbacks import Callbacks
from trainer.engine.loop import Loop
from trainer.engine.observers import Observer
from trainer.reports import summary, text
from trainer.reports.console import Logger
from trainer.reports.events import EventFile
from trainer.reports.scores import Scores
from trainer.reports.tensorboard import TensorBoardReport
from trainer.run import calls, memories, resuming
from trainer.run.job import Job
from trainer.run.signals import Interruption, Signals
from trainer.storage import checkpoints, files, keras_file
from trainer.storage.run_folder import RunFolder
from trainer.tuning.tuner import Tuner


class Recorder:
    """Resumes a run from its folder, and keeps that up to date. Every worker has one, and only the chief writes."""

    def __init__(
        self,
        config: Config,
        job: Job,
        folder: RunFolder,
        place: calls.Place,
        loop: Loop,
        callbacks: Callbacks,
        logger: Logger,
        tuner: Callable[[], Tuner],
    ) -> None:
        self._config, self._job, self._folder, self._place = config, job, folder, place
        self._loop, self._logger, self._tuner = loop, logger, tuner
        self._writes = loop.feed.devices.is_chief and not place.is_past
        self.keeper = resuming.Keeper(config, job, folder, place, loop, callbacks)
        self.is_open = False
        self._checkpointer: resuming.Checkpointer | None = None
        self._facts: Record = {}
        self._events: EventFile | None = None

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around the loop."""
        place, job, finished = self._place, self._job, False
        try:
            with memories.logs_kept(job.callbacks if place.checkpoint or place.is_past else []):
                yield
            finished = not self._loop.diverged or job.model.stop_training
        finally:
            if self.is_open and not self._config.model:
                calls.leave_mark(self._config, job, place, self._loop.progress.step, finished)

    def open(self, signals: Signals, began: float, stack: ExitStack) -> list[Observer]:
        """Once the model is built and nothing has been refused. Returns the observers that write."""
        config, loop, folder = self._config, self._loop, self._folder
        self.is_open, self._began, self._facts = True, began, {"resumed_from_step": loop.progress.step}
        observers: list[Observer] = []
        events = self._events = self._open_folder(stack) if self._writes else None
        if config.profile.enabled and not self._place.is_past:
            # It goes first, so that the others know a profiled block when they see one.
            observers.append(Profiler(loop.snapshot, config.profile, folder.path, self._logger, events))
        if events:
            name = folder.path.resolve().name
            observers.append(TensorBoardReport(loop.snapshot, events, config, name, lambda: self._tuner().standings))
        if config.checkpoint.enabled and not self._place.is_past:
            self._checkpointer = resuming.Checkpointer(
                config, loop, folder if self._writes else None, lambda: self.keeper.checkpoint(self._tuner().record())
            )
            observers.append(self._checkpointer)
        return [*observers, Interruption(signals, loop, self._checkpointer.save if self._checkpointer else None)]

    def _open_folder(self, stack: ExitStack) -> EventFile:
        folder, place = self._folder, self._place
        # The summary comes first, as it is what marks the folder as a run.
        self.write_summary("running")
        folder.write_config(self._config)
        self._logger.log_file = folder.log_file
        if self._job.description:
            files.write_json(folder.data_file, asdict(self._job.description))
        checkpoints.set_aside(place.damaged)
        if place.follows:
            keep = self._config.checkpoint.keep
            checkpoints.keep_for_call(folder.checkpoints, len(place.earlier) - 1, place.follows, keep)
        events = EventFile(folder.path)
        stack.callback(events.close_quietly)
        if step := self._loop.progress.step:
            events.restart(step + 1)
        return events

    def announce(self) -> None:
        checkpoint, path = self._place.checkpoint, self._folder.path
        for damaged in self._place.damaged:
            self._logger.info(f"note     The checkpoint {damaged.name} is damaged; the one before it is used.")
        if checkpoint and calls.has_ended(checkpoint.record, self._loop.length):
            self._logger.warn(f"{path} holds this run finished, so nothing is trained and its result is handed back.")
        elif self._place.is_past and not checkpoint:
            self._logger.warn(f"{path} no longer has this call's checkpoint, so it trains again, and writes nothing.")

    def note_result(self, scores: Scores | None, kept_epoch: int | None) -> None:
        self._facts |= {
            "score": scores and scores.record(),
            "kept_epoch": None if kept_epoch is None else kept_epoch + 1,
        }
        for title, grid in (scores.by_class() if scores else {}).items():
            if self._events:
                self._events.text(f"validation/{title}", text.markdown(*grid), self._loop.progress.step)
                self._events.flush()

    def save_model(self) -> None:
        model = self._loop.model
        if self._writes and self._loop.session.state.is_finite():
            with keras_file.without_optimizer(model) if uses_preset(self._config) else nullcontext():
                keras_file.save(model, self._folder, self._logger.info)
            # By this a script is known to have loaded that file, and to go on from it.
            self._facts |= {} if self._config.model else {"final_weights": identity.of_weights(model)}

    def write_summary(self, status: str, error: str | None = None) -> None:
        if self._writes:
            more = self._facts | {
                "tuning": self._tuner().record(),
                "identity": self.keeper.described,
                "wall_seconds": time.monotonic() - self._began,
                "checkpoint_seconds": self._checkpointer.seconds if self._checkpointer else 0.0,
                "error": error,
            }
            self._folder.write_summary(summary.summarise(self._config, self._loop.snapshot(), status, **more))

    def mark_failed(self, message: str) -> None:
        """Without asking TensorFlow for anything, which may be stuck."""
        if self._writes and self.is_open:
            self._folder.mark("failed", message)
