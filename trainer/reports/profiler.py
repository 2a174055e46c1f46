"""Capturing a profile of some steady steps, where TensorBoard's Profile tab finds it."""

import math
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import tensorflow as tf

from trainer.compilation.blockers import layer_names
from trainer.config import schema
from trainer.engine.loop import Observer
from trainer.engine.program import Block
from trainer.reports import profiles
from trainer.reports.console import Voice
from trainer.reports.events import EventFile
from trainer.storage import files


class Profiler(Observer):
    """The window runs one step per call, since a step marker can only be set around a call."""

    def __init__(self, config: schema.Profile, folder: Path, voice: Voice, events: EventFile | None) -> None:
        self._config, self._folder, self._voice, self._events = config, folder, voice, events
        self._capture: ExitStack | None = None
        self._marker = ExitStack()
        self._step_ms: list[float] = []
        self._done = False

    def on_begin(self) -> None:
        loop = self.loop
        left = (loop.schedule.planned_steps(loop.feed.steps) or math.inf) - loop.progress.step
        # A short run starts its window sooner, but never on the step that compiles.
        self._start = loop.progress.step + max(min(self._config.after_steps, left - self._config.steps - 1), 1)

    def most_steps(self, training: bool) -> float:
        return math.inf if self._done or not training else max(self._start - self.loop.progress.step, 1)

    def before_block(self) -> None:
        loop = self.loop
        if self._done or loop.progress.step < self._start:
            return
        # An epoch's short last batch is no steady step, and may compile.
        if loop.feed.has_short_batch and loop.feed.position.batches + 1 == loop.feed.steps:
            self._finish()
            return
        if self._capture is None:
            self._capture = ExitStack()
            self._scratch = self._capture.enter_context(tempfile.TemporaryDirectory(dir=self._folder, prefix=".draft"))
            tf.profiler.experimental.start(self._scratch)
        self._marker.enter_context(tf.profiler.experimental.Trace("train", step_num=loop.progress.step, _r=1))

    def after_block(self, block: Block) -> None:
        if self._capture:
            self._marker.close()
            block.profiled = True
            self._step_ms.append(block.step_ms)
            if len(self._step_ms) == self._config.steps:
                self._finish()

    def on_validation_begin(self) -> None:
        self._finish()

    def on_epoch_end(self, logs: dict[str, Any]) -> None:
        self._finish()

    def close(self) -> None:
        if self._capture:
            self._marker.close()
            tf.profiler.experimental.stop(save=False)
            self._capture.close()

    def _finish(self) -> None:
        if self._capture is None or not self._step_ms:
            return
        devices = self.loop.session.devices
        suffix = f"-worker{devices.worker}" if devices.workers > 1 else ""
        # Workers share one folder, and on one machine also a host name.
        path = self._folder / "plugins/profile" / f"step-{self._start}" / f"{socket.gethostname()}{suffix}.xplane.pb"
        path.parent.mkdir(parents=True, exist_ok=True)
        self._marker.close()
        with self._capture:
            self._capture, self._done = None, True
            tf.profiler.experimental.stop()
            next(Path(self._scratch).rglob("*.xplane.pb")).replace(path)
        local = [f"{devices.kind}:{tf.DeviceSpec.from_string(name).device_index}" for name in devices.names]
        report = profiles.read(path, len(self._step_ms), local, layer_names(self.loop.model))
        report["step_ms"] = sum(self._step_ms) / len(self._step_ms)
        files.write_json(self._folder / f"profile{suffix}.json", report)
        for part in profiles.describe(report):
            self._voice.say(part)
        if self._events:
            self._events.text("profile", profiles.markdown(report))
