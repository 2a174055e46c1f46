"""One run, from either door: config -> model and data -> plan -> loop -> record."""

import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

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
from trainer.inference.assessing import assess
from trainer.reports import announcements, scores
from trainer.reports.console import ConsoleReport, Logger
from trainer.run import faults
from trainer.run.final_metrics import FinalMetrics
from trainer.run.job import Job, check_workers_read_alike, prepare
from trainer.run.signals import Handler, Signals
from trainer.run.startup import process_settings
from trainer.storage.run_folder import RunFolder
from trainer.tuning.tuner import Tuner

if TYPE_CHECKING:
    from trainer.run.recorder import Recorder


class Run:
    """Prepares a job, hands the loop its tuner and observers, and says how it ended.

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
        self.logger = Logger(verbose if devices.is_chief else 0)
        self.signals = Signals(second_interrupt)
        self._recorder: Recorder | None = None
        self._tuner: Tuner | None = None
        self._resumed: Record = {}  # the record of the checkpoint that it goes on from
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
            self._set_up(make_job())
            self._train(stack)
            self._assess()
            # No worker may leave while another still watches for it.
            self.devices.barrier()
        self._finish()
        return self._callbacks.history

    def _set_up(self, job: Job) -> None:
        config, folder, place, self._job = self.config, self.folder, None, job
        if folder:
            # Imported here, so that a run without a folder does not pay for loading TensorBoard.
            from trainer.run import calls
            from trainer.run.recorder import Recorder

            place = calls.find(config, job, folder, self.devices)
            self._resumed = place.checkpoint.record if place.checkpoint else {}
        self._loop = Loop(prepare(config, job, self.devices, self._resumed.get("seed")), self._new_tuner)
        self._callbacks = Callbacks(job.callbacks, self._loop, self.logger.verbose)
        if folder and place:
            self._recorder = Recorder(config, job, folder, place, self._loop, self._callbacks, self.logger, self.tuner)

    def _train(self, stack: ExitStack) -> None:
        loop, recorder = self._loop, self._recorder
        with recorder.training() if recorder else nullcontext():
            loop.run(
                self._callbacks, lambda: self._observers(stack), recorder.keeper.begin if recorder else lambda: None
            )
        if loop.diverged and not loop.model.stop_training:
            if recorder and loop.progress.step > 1:
                recorder.save_model()
            batch, compiled = loop.diverged_on, not self.config.compile.run_eagerly
            only_compiled = compiled and batch is not None and divergence.is_finite_eagerly(loop.session, batch)
            raise Diverged(announcements.divergence(loop.snapshot(), only_compiled))

    def _assess(self) -> None:
        """How good the model is that the run ends with."""
        job, kept, found = self._job, self._callbacks.restored_epoch, None
        if job.description and job.validation and not self._loop.diverged:
            found = assess(job.model, job.validation, job.description, self.devices)
        self._verdict = [] if kept is None else [f"kept     epoch {kept + 1}, the best"]
        self._verdict += [
            *(found.verdict() if found else ()),
            *scores.overfitting(self._callbacks.history.history, kept),
        ]
        if job.description and not job.validation:
            self._verdict.append("note     There is no validation data, so these figures say nothing of new examples.")
        if self._recorder:
            self._recorder.note_result(found, kept)

    def tuner(self) -> Tuner:
        assert self._tuner
        return self._tuner

    def _new_tuner(self) -> Tuner:
        """Whenever the model has been compiled anew."""
        loop, is_first = self._loop, self._tuner is None
        if self._recorder and not (is_first and self._resumed):
            self._recorder.keeper.trace()
        check_workers_read_alike(loop.feed)
        will_train = not (loop.length.is_reached(loop.progress) or loop.progress.stopped_early)
        choice, began = (self._resumed.get("choice"), self._began) if is_first else (None, None)
        self._tuner = Tuner(self.config, loop.ready, choice, began, will_train, lambda: bool(self.signals.received))
        self._tuner.on_change = self.logger.info
        return self._tuner

    def _observers(self, stack: ExitStack) -> list[Observer]:
        """Those that need a built model. This is also when the header can be printed."""
        loop, logger, recorder = self._loop, self.logger, self._recorder
        observers: list[Observer] = [ConsoleReport(loop.snapshot, logger)]
        if recorder or logger.verbose:
            observers.append(FinalMetrics(loop, self._callbacks))
        if recorder:
            observers += recorder.open(self.signals, self._began, stack)
        run, hooks = loop.snapshot(), self._callbacks.with_batch_hooks
        for line in announcements.header(
            self.config, run, self._job.data_lines, self.tuner().standings, hooks, self.folder, bool(self._resumed)
        ):
            logger.info(line)
        if run.dropped:
            logger.warn(announcements.dropped(run))
        if recorder:
            recorder.announce()
        return observers

    def _finish(self) -> None:
        if self._recorder:
            with self.devices.on_first(), self._recording_failure(), faults.explained(self.config, self.folder):
                self._recorder.save_model()
                self._recorder.write_summary("diverged" if self._loop.diverged else "finished")
        for line in announcements.closing(
            self._loop.snapshot(), time.monotonic() - self._began, self._verdict, self.folder
        ):
            self.logger.info(line)

    def _record_lost_worker(self, message: str) -> None:
        if self._recorder:
            self._recorder.mark_failed(message)

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with suppress(OSError):
                self._record_failure(error)
            if isinstance(error, Interrupted) and self.folder:
                error.args = (f"{error} {faults.how_to_resume(self.config, self.folder)}",)
            raise

    def _record_failure(self, error: BaseException) -> None:
        interrupted = isinstance(error, KeyboardInterrupt)
        status = "interrupted" if interrupted else "diverged" if type(error) is Diverged else "failed"
        explained = isinstance(error, TrainerError | Interrupted)
        message = str(error) if explained else f"{type(error).__name__}: {error}"
        if self._recorder and self._recorder.is_open:
            self._recorder.write_summary(status, message)
            self.logger.to_file(without_secrets(message if explained else traceback.format_exc()))
        # Input that is refused before training starts leaves the folder as it was.
        elif self.folder and self.devices.is_chief and not (isinstance(error, BadInput) or self.folder.has_results()):
            self.folder.mark(status, message)
            self.folder.write_config(self.config)
