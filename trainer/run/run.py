"""One run, from either door: config -> model and data -> plan -> loop -> record."""

import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import keras

from trainer.aliases import Record
from trainer.config.environment import without_secrets
from trainer.config.schema import Config
from trainer.devices import Devices, watchdog
from trainer.diagnostics import divergence
from trainer.engine.callbacks import Callbacks
from trainer.engine.loop import Loop
from trainer.engine.observers import Observer
from trainer.errors import BadInput, Diverged, Interrupted, TrainerError
from trainer.reports import announcements, summary
from trainer.reports.console import ConsoleReport, Logger
from trainer.run import calls, description, faults, memories, resuming
from trainer.run.final_metrics import FinalMetrics
from trainer.run.job import Job, check_workers_read_alike, prepare
from trainer.run.signals import Handler, Interruption, Signals
from trainer.run.startup import process_settings
from trainer.storage import checkpoints, files, keras_file
from trainer.storage.run_folder import RunFolder
from trainer.tuning.tuner import Tuner


class Run:
    """Prepares a job, picks its plan, hands the loop its observers, and records how it ended.

    `folder` is None for a run that writes nothing. The chief must have claimed it.
    """

    def __init__(
        self,
        config: Config,
        devices: Devices,
        folder: RunFolder | None,
        verbose: int,
        second_interrupt: Handler = signal.default_int_handler,
    ) -> None:
        self.config, self.devices, self.folder = config, devices, folder
        self.own_folder = folder if devices.is_chief else None
        self.logger = Logger(verbose if devices.is_chief else 0)
        self.signals = Signals(second_interrupt)
        self.loop: Loop | None = None  # once it has a model that is built
        self.keeper: resuming.Keeper | None = None
        self.tuner: Tuner | None = None
        self.checkpointer: resuming.Checkpointer | None = None
        self.facts: Record = {"resumed_from_step": 0}
        self._began = time.monotonic()

    def train(self, make_job: Callable[[], Job]) -> keras.callbacks.History:
        with ExitStack() as stack:
            stack.enter_context(process_settings(self.config, self.devices))
            if self.folder:
                stack.enter_context(self.signals.handled())
            stack.enter_context(self._recording_failure())
            stack.enter_context(faults.explained(self.config, self.folder))
            timeout = self.config.distribute.timeout_seconds
            stack.enter_context(watchdog.watching(self.devices, timeout, self._record_lost_worker))
            history = self._train(make_job(), stack)
            # No worker may leave while another still watches for it.
            self.devices.barrier()
        self._finish()
        return history

    def _train(self, job: Job, stack: ExitStack) -> keras.callbacks.History:
        config, folder = self.config, self.folder
        place = calls.find(config, job, folder, self.devices) if folder else None
        record = place.checkpoint.record if place and place.checkpoint else {}
        ready = prepare(config, job, self.devices, record.get("seed"))
        loop = Loop(ready, lambda: self._new_tuner(loop, record))
        callbacks = Callbacks(job.callbacks, loop, self.logger.verbose)
        if folder and place:
            self.keeper = resuming.Keeper(config, job, folder, place, loop, callbacks)
            self.own_folder = None if place.is_past else self.own_folder
        finished = False
        try:
            with memories.logs_kept(job.callbacks if record or (place and place.is_past) else []):
                begin = self.keeper.begin if self.keeper else lambda: None
                loop.run(callbacks, lambda: self._observers(job, loop, callbacks, stack), begin)
            finished = not loop.diverged or job.model.stop_training
        finally:
            if place and self.loop and not config.model:
                calls.leave_mark(config, job, place, loop.progress.step, finished)
        if not finished:
            if loop.progress.step > 1:
                self._save_model(loop)
            batch, compiled = loop.diverged_on, not config.compile.run_eagerly
            only_compiled = compiled and batch is not None and divergence.is_finite_eagerly(loop.session, batch)
            raise Diverged(announcements.divergence(loop.snapshot(), only_compiled))
        return callbacks.history

    def _new_tuner(self, loop: Loop, resumed: Record) -> Tuner:
        """Whenever the model has been compiled anew."""
        is_first = self.tuner is None
        if self.keeper and not (is_first and resumed):
            self.keeper.trace()
        check_workers_read_alike(loop.feed)
        will_train = not (loop.length.is_reached(loop.progress) or loop.progress.stopped_early)
        choice, began = (resumed.get("choice"), self._began) if is_first else (None, None)
        self.tuner = Tuner(self.config, loop.ready, choice, began, will_train, lambda: bool(self.signals.received))
        self.tuner.on_change = self.logger.info
        return self.tuner

    def _observers(self, job: Job, loop: Loop, callbacks: Callbacks, stack: ExitStack) -> list[Observer]:
        """Once the model is built and nothing has been refused. Only now is the folder written to."""
        config, keeper, self.loop = self.config, self.keeper, loop
        self.facts["resumed_from_step"] = loop.progress.step
        observers: list[Observer] = [ConsoleReport(loop.snapshot, self.logger)]
        if self.folder or self.logger.verbose:
            observers.append(FinalMetrics(loop, callbacks))
        if self.folder and keeper:
            if self.own_folder:
                self._open_folder(self.own_folder, job, keeper.place)
            if not keeper.place.is_past:
                observers = self._with_recorders(observers, loop, self.folder, stack)
            if config.checkpoint.enabled and not keeper.place.is_past:
                self.checkpointer = resuming.Checkpointer(
                    config, loop, self.own_folder, lambda: keeper.checkpoint(self.tuner.record() if self.tuner else {})
                )
                observers.append(self.checkpointer)
            observers.append(Interruption(self.signals, loop, self.checkpointer))
        self._announce(loop, callbacks)
        return observers

    def _announce(self, loop: Loop, callbacks: Callbacks) -> None:
        assert self.tuner
        standings, run = self.tuner.standings, loop.snapshot()
        checkpoint = self.keeper and self.keeper.place.checkpoint
        hooks = callbacks.with_batch_hooks
        for line in announcements.header(self.config, run, standings, hooks, self.folder, checkpoint or None):
            self.logger.info(line)
        if run.dropped:
            self.logger.warn(announcements.dropped(run))
        if self.folder and checkpoint and calls.has_ended(checkpoint.record, loop.length):
            self.logger.warn(
                f"{self.folder.path} holds this run finished, so nothing is trained and its result is handed back."
            )

    def _open_folder(self, folder: RunFolder, job: Job, place: calls.Place) -> None:
        # The summary comes first, as it is what marks the folder as a run.
        self._record("running")
        folder.write_config(self.config)
        self.logger.log_file = folder.log_file
        if job.data_record:
            files.write_json(folder.data_file, job.data_record)
        checkpoints.set_aside(place.damaged)
        if place.follows:
            checkpoints.keep_for_call(
                folder.checkpoints, len(place.earlier) - 1, place.follows, self.config.checkpoint.keep
            )

    def _with_recorders(
        self, observers: list[Observer], loop: Loop, folder: RunFolder, stack: ExitStack
    ) -> list[Observer]:
        # Imported here, so that a run without a folder does not pay for loading TensorBoard.
        from trainer.diagnostics.profiler import Profiler
        from trainer.reports.events import EventFile
        from trainer.reports.tensorboard import TensorBoardReport

        events = None
        if self.own_folder:
            events = EventFile(folder.path)
            stack.callback(events.close_quietly)
            if self.facts["resumed_from_step"]:
                events.restart(self.facts["resumed_from_step"] + 1)
            name = folder.path.resolve().name
            report = TensorBoardReport(
                loop.snapshot, events, self.config, name, lambda: self.tuner.standings if self.tuner else None
            )
            observers = [*observers, report]
        if self.config.profile.enabled:
            # It goes first, so that the others know a profiled block when they see one.
            observers = [Profiler(loop.snapshot, self.config.profile, folder.path, self.logger, events), *observers]
        return observers

    def _save_model(self, loop: Loop) -> None:
        if self.own_folder and loop.session.state.is_finite():
            keras_file.save(loop.model, self.own_folder, self.logger.info)

    def _finish(self) -> None:
        assert self.loop
        with self.devices.on_first(), self._recording_failure(), faults.explained(self.config, self.folder):
            self._save_model(self.loop)
            if self.own_folder and not self.config.model:
                self.facts["final_weights"] = description.of_weights(self.loop.model)
            self._record("diverged" if self.loop.diverged else "finished")
        for line in announcements.closing(self.loop.snapshot(), time.monotonic() - self._began, self.folder):
            self.logger.info(line)

    def _record(self, status: str, error: str | None = None) -> None:
        folder = self.own_folder
        if folder and self.loop:
            seconds = time.monotonic() - self._began
            saving = self.checkpointer.seconds if self.checkpointer else 0.0
            more = self.facts | {
                "tuning": self.tuner and self.tuner.record(),
                "identity": self.keeper and self.keeper.described,
            }
            more |= {"wall_seconds": seconds, "checkpoint_seconds": saving, "error": error}
            folder.write_summary(summary.summarise(self.config, self.loop.snapshot(), status, **more))
        elif folder and error and not folder.has_results():
            folder.mark(status, error)
            folder.write_config(self.config)

    def _record_lost_worker(self, message: str) -> None:
        if self.own_folder and self.loop:
            self.own_folder.mark("failed", message)

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            interrupted = isinstance(error, KeyboardInterrupt)
            status = "interrupted" if interrupted else "diverged" if type(error) is Diverged else "failed"
            explained = isinstance(error, TrainerError | Interrupted)
            # Input that is refused before training starts leaves the folder as it was.
            if self.loop or not isinstance(error, BadInput):
                with suppress(OSError):
                    self._record(status, str(error) if explained else f"{type(error).__name__}: {error}")
                    self.logger.to_file(without_secrets(str(error) if explained else traceback.format_exc()))
            if isinstance(error, Interrupted) and self.folder:
                error.args = (f"{error} {faults.how_to_resume(self.config, self.folder)}",)
            raise
