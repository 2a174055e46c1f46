"""What a run shows in TensorBoard."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import summary as custom_scalar
from tensorboard.plugins.hparams import api_pb2
from tensorboard.plugins.hparams import summary_v2 as hparams

from trainer.aliases import Record
from trainer.config import targets
from trainer.config.schema import Config
from trainer.engine.observers import Observer, Snapshot
from trainer.engine.program import Block
from trainer.engine.progress import Logs
from trainer.reports import announcements, summary
from trainer.reports.events import EventFile
from trainer.tuning.standings import Standings

# Blocks of one step can be a millisecond apart, and writing after each would double the step.
WRITE_SECONDS = 0.25
HPARAMS_METRICS = (
    *("time/step_ms", "time/compile_seconds", "throughput/examples_per_second"),
    *("validation/loss", "validation/accuracy"),
)
TIMING_CHARTS = {
    "Step time (ms)": r"^time/step_ms$",
    "Where a step waits (ms)": r"^time/(input_wait|all_reduce)_ms$",
    "Compute time per device (ms)": r"^device/.*/compute_ms$",
    "Examples per second": r"^throughput/examples_per_second$",
    "Compile time (s)": r"^time/compile_seconds$",
    "Memory (MB)": r"^(memory/|device/.*/peak_memory_mb$)",
}


class _AnyValue(hparams.Domain):
    """TensorBoard hides every row if a column has no type, and any row whose value a column's list lacks."""

    def __init__(self, dtype: type) -> None:
        self._dtype = dtype

    @property
    def dtype(self) -> type:
        return self._dtype

    def sample_uniform(self, rng: object = None) -> NoReturn:
        raise NotImplementedError

    def update_hparam_info(self, hparam_info: api_pb2.HParamInfo) -> None:
        hparam_info.type = api_pb2.DATA_TYPE_STRING if self._dtype is str else api_pb2.DATA_TYPE_FLOAT64


def _layout() -> Summary:
    charts = [
        layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=[pattern]))
        for title, pattern in TIMING_CHARTS.items()
    ]
    return custom_scalar.pb(layout_pb2.Layout(category=[layout_pb2.Category(title="Timing", chart=charts)]))


class TensorBoardReport(Observer):
    """Writes scalars after blocks and epochs, and the run's columns for the HParams tab."""

    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        events: EventFile,
        config: Config,
        run_name: str,
        standings: Callable[[], Standings],
    ) -> None:
        self._snapshot, self._standings = snapshot, standings
        self._has_hparams = self._is_settled = False
        self._first_rate = 0.0
        self._events, self._config, self._run_name = events, config, run_name
        self._written, self._written_step = -math.inf, -1
        self._steady: list[Block] = []
        self._has_graph = False

    def on_begin(self) -> None:
        self._events.summary(_layout())
        self._first_rate = summary.learning_rate(self._snapshot())
        # TensorBoard keeps the first values that it reads, so while the plan may still change they wait for the end.
        self._is_settled = bool(self._standings().closed)

    def close(self) -> None:
        with suppress(OSError):
            if not self._has_hparams:
                self._write_hparams()
            if (standings := self._standings()).how == "measured":
                self._events.text("tuning", announcements.trials_markdown(standings.judged()))

    def _write_hparams(self) -> None:
        values, self._has_hparams = self._hparams(), True
        columns = [hparams.HParam(name, _AnyValue(type(value))) for name, value in values.items()]
        self._events.summary(hparams.hparams_config_pb(columns, [hparams.Metric(tag) for tag in HPARAMS_METRICS]))
        self._events.summary(hparams.hparams_pb(values, trial_id=self._run_name))

    def _hparams(self) -> Record:
        """The same keys and types in every run, or TensorBoard hides rows and columns."""
        run = self._snapshot()
        ran = summary.effective(run)
        return {
            "model": targets.short_name(self._config.model.get("_target_") or run.model.name),
            "mode": run.plan.mode,
            "precision": ran["precision"],
            "rewrites": " ".join(ran["rewrites"]) or "none",
            "kernels": " ".join(ran["kernels"]) or "none",
            "devices": f"{ran['replicas']} x {ran['device_type']}",
            "batch_size": ran["batch_size"],
            "optimizer": type(run.optimizer).__name__,
            "learning_rate": float(f"{self._first_rate:.6g}"),
        }

    def after_block(self, block: Block) -> None:
        run = self._snapshot()
        if self._is_settled and not self._has_hparams:  # only now does a trace show which rewrites and kernels ran
            self._write_hparams()
        # An epoch's short last batch is a call of its own, and would be a spike in the chart.
        if block.is_steady and not (run.has_short_batch and block.examples < run.batch_size):
            self._steady.append(block)
        if not self._has_graph and run.graph:
            self._events.graph(run.graph)
            self._has_graph = True
        if time.monotonic() - self._written > WRITE_SECONDS:
            self._write_progress()

    def _write_progress(self) -> None:
        run = self._snapshot()
        gauges = run.gauges()
        values = {f"train/{name}": value for name, value in run.logs().items()}
        values["train/learning_rate"] = gauges.learning_rate
        if run.scales_loss:
            values["train/loss_scale"] = gauges.loss_scale
        self._events.scalars(run.progress.step, values | self._speed(run))
        self._events.flush()
        self._written, self._written_step = time.monotonic(), run.progress.step

    def _speed(self, run: Snapshot) -> Record:
        blocks, self._steady = self._steady, []
        if not blocks:
            return {}
        devices, flops = run.devices, run.flops_per_example
        steps, seconds = sum(block.steps for block in blocks), sum(block.seconds for block in blocks)
        rate = sum(block.examples for block in blocks) / seconds
        step_ms = seconds / steps * 1e3
        lap_ms = {name: sum(block.laps.get(name, 0) for block in blocks) / steps * 1e3 for name in blocks[-1].laps}
        values = {
            "time/step_ms": step_ms,
            "time/input_wait_ms": lap_ms.get("input", 0.0),
            "time/all_reduce_ms": lap_ms.get("all_reduce"),
            "throughput/examples_per_second": rate,
            "throughput/gflops": flops * rate / 1e9 or None,
            "memory/host_mb": psutil.Process().memory_info().rss / 2**20,
        }
        for replica, label in enumerate(devices.labels):
            alone = step_ms - lap_ms.get("input", 0.0) if devices.replicas == 1 else None
            values[f"device/{label}/compute_ms"] = lap_ms.get(f"compute/{replica}", alone)
        return values | {f"device/{name}/peak_memory_mb": mb for name, mb in summary.peak_device_mb(devices).items()}

    def on_epoch_end(self, logs: Logs) -> None:
        run = self._snapshot()
        timing = run.timing
        values = {f"validation/{name[4:]}": value for name, value in logs.items() if name.startswith("val_")}
        values["time/compile_seconds"] = run.compile_seconds
        values |= {f"time/step_ms_p{percent}": timing.percentile(percent) for percent in (50, 95)}
        self._events.scalars(run.progress.step, values)
        if self._written_step != run.progress.step:
            self._write_progress()
        if timing.step_ms:
            self._events.histogram(run.progress.step, "time/step_ms_histogram", timing.step_ms[-256:])
        self._events.flush()
