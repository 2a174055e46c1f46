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
from trainer.engine.callbacks import Callbacks
from trainer.engine.loop import Loop
from trainer.engine.observers import Observer
from trainer.errors import BadInput, Diverged, Interrupted, TrainerError
from trainer.reports import announcements, summary
from trainer.reports.console import ConsoleReport, Logger
from trainer.run import faults, resuming
from trainer.run.job import Job, prepare
from trainer.run.signals import Handler, Interruption, Signals
from trainer.run.startup import process_settings
from trainer.storage import checkpoints, files, keras_file
from trainer.storage.run_folder import RunFolder
from trainer.tuning.choice import Choice, choose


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
        self.loop: Loop | None = None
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
        checkpoint = resuming.newest_checkpoint(folder, self.devices)
        record = checkpoint.record if checkpoint else {}
        ready = prepare(config, job, self.devices, record.get("seed"))
        described = resuming.describe(ready.session, ready.feed) if folder else {}
        if checkpoint and folder:
            resuming.check_fits(checkpoint, described, ready.session, folder)
        choice = choose(config, ready, record.get("choice"), bool(folder), lambda: bool(self.signals.received))

        loop = Loop(ready, choice.plan)
        callbacks = Callbacks(job.callbacks, loop, self.logger.verbose)
        if checkpoint:
            resuming.restore(checkpoint, loop, callbacks)
        self.loop = loop
        self.facts |= {"resumed_from_step": loop.progress.step, "tuning": choice.record(), "identity": described}
        observers: list[Observer] = [callbacks, ConsoleReport(loop.snapshot, self.logger)]
        if self.own_folder:
            self._open_folder(self.own_folder, job)
            checkpoints.set_aside(checkpoint.damaged if checkpoint else [])
        if folder:
            observers = self._with_recorders(observers, loop, folder, choice, stack)
            if config.checkpoint.enabled:
                constants = {
                    "identity": record.get("identity", described),
                    "seed": ready.seed,
                    "choice": choice.record() | {"trials": []},
                }
                self.checkpointer = resuming.Checkpointer(
                    config.checkpoint, loop, self.own_folder, callbacks, constants
                )
                observers.append(self.checkpointer)
            observers.append(Interruption(self.signals, loop, self.checkpointer))
        for line in announcements.header(
            config, loop.snapshot(), choice.how, callbacks.with_batch_hooks, folder, checkpoint
        ):
            self.logger.info(line)

        loop.run(observers)
        if loop.diverged and not job.model.stop_training:
            if loop.progress.step > 1:
                self._save_model(loop)
            raise Diverged(announcements.divergence(loop.snapshot()))
        return callbacks.history

    def _open_folder(self, folder: RunFolder, job: Job) -> None:
        # The summary comes first, as it is what marks the folder as a run.
        self._record("running")
        folder.write_config(self.config)
        self.logger.log_file = folder.log_file
        if job.data_record:
            files.write_json(folder.data_file, job.data_record)

    def _with_recorders(
        self, observers: list[Observer], loop: Loop, folder: RunFolder, choice: Choice, stack: ExitStack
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
            if choice.how == "measured":
                events.text("tuning", announcements.trials_markdown(choice.trials))
            observers = [*observers, TensorBoardReport(loop.snapshot, events, self.config, folder.path.resolve().name)]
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
            self._record("diverged" if self.loop.diverged else "finished")
        for line in announcements.closing(self.loop.snapshot(), time.monotonic() - self._began, self.folder):
            self.logger.info(line)

    def _record(self, status: str, error: str | None = None) -> None:
        folder = self.own_folder
        if folder and self.loop:
            seconds = time.monotonic() - self._began
            saving = self.checkpointer.seconds if self.checkpointer else 0.0
            more = self.facts | {"wall_seconds": seconds, "checkpoint_seconds": saving, "error": error}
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
            status = "interrupted" if interrupted else "diverged" if isinstance(error, Diverged) else "failed"
            explained = isinstance(error, TrainerError | Interrupted)
            # Input that is refused before training starts leaves the folder as it was.
            if self.loop or not isinstance(error, BadInput):
                with suppress(OSError):
                    self._record(status, str(error) if explained else f"{type(error).__name__}: {error}")
                    self.logger.to_file(without_secrets(str(error) if explained else traceback.format_exc()))
            if isinstance(error, Interrupted) and self.folder:
                error.args = (f"{error} {faults.how_to_resume(self.config, self.folder)}",)
            raise
