"""Capturing a profile of some steady steps, where TensorBoard's Profile tab finds it."""

import math
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import tensorflow as tf

from trainer.compilation.blockers import layer_names
from trainer.config import schema
from trainer.devices import short_name
from trainer.diagnostics import profiles
from trainer.engine.observers import Observer, Snapshot
from trainer.engine.program import Block
from trainer.engine.progress import Logs
from trainer.internals import tf_private
from trainer.reports.console import Logger
from trainer.reports.events import EventFile
from trainer.storage import files


class Profiler(Observer):
    """The window runs one step per call, since a step marker can only be set around a call."""

    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        config: schema.Profile,
        folder: Path,
        logger: Logger,
        events: EventFile | None,
    ) -> None:
        self._config, self._folder, self._logger, self._events = config, folder, logger, events
        self._snapshot = snapshot
        self._capture: ExitStack | None = None
        self._marker = ExitStack()
        self._step_ms: list[float] = []
        self._done = False

    def on_begin(self) -> None:
        run = self._snapshot()
        left = (run.length.planned_steps(run.steps_per_pass) or math.inf) - run.progress.step
        # A short run starts its window sooner, but never on the step that compiles.
        self._start = run.progress.step + max(min(self._config.after_steps, left - self._config.steps - 1), 1)

    def max_block_steps(self, training: bool) -> float:
        return math.inf if self._done or not training else max(self._start - self._snapshot().progress.step, 1)

    def before_block(self) -> None:
        run = self._snapshot()
        if self._done or run.progress.step < self._start:
            return
        # An epoch's short last batch is no steady step, and may compile.
        if run.next_batch_is_short:
            self._finish()
            return
        if self._capture is None:
            self._capture = ExitStack()
            self._scratch = self._capture.enter_context(tempfile.TemporaryDirectory(dir=self._folder, prefix=".draft"))
            tf.profiler.experimental.start(self._scratch)
        self._marker.enter_context(tf_private.step_marker(run.progress.step))

    def after_block(self, block: Block) -> None:
        if self._capture:
            self._marker.close()
            block.profiled = True
            self._step_ms.append(block.step_ms)
            if len(self._step_ms) == self._config.steps:
                self._finish()

    def on_validation_begin(self) -> None:
        self._finish()

    def on_epoch_end(self, logs: Logs) -> None:
        self._finish()

    def close(self) -> None:
        if self._capture:
            self._marker.close()
            tf.profiler.experimental.stop(save=False)
            self._capture.close()

    def _finish(self) -> None:
        if self._capture is None or not self._step_ms:
            return
        run = self._snapshot()
        devices = run.devices
        suffix = f"-worker{devices.worker}" if devices.workers > 1 else ""
        # Workers share one folder, and on one machine also a host name.
        path = self._folder / "plugins/profile" / f"step-{self._start}" / f"{socket.gethostname()}{suffix}.xplane.pb"
        path.parent.mkdir(parents=True, exist_ok=True)
        self._marker.close()
        with self._capture:
            self._capture, self._done = None, True
            tf.profiler.experimental.stop()
            next(Path(self._scratch).rglob("*.xplane.pb")).replace(path)
        local = list(map(short_name, devices.names))
        report = profiles.read(path, len(self._step_ms), local, layer_names(run.model))
        report["step_ms"] = sum(self._step_ms) / len(self._step_ms)
        files.write_json(self._folder / f"profile{suffix}.json", report)
        for part in profiles.describe(report):
            self._logger.info(part)
        if self._events:
            self._events.text("profile", profiles.markdown(report))
