"""Sweeps: Hydra's launcher runs the jobs, and each job runs in a process of its own."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from trainer.cli import objective, processes
from trainer.cli.hydra_app import is_override
from trainer.config import loading
from trainer.config.schema import Config
from trainer.errors import BadInput
from trainer.reports import compare
from trainer.storage.run_folder import RunFolder

FAILURES = "failed_jobs.txt"  # a file, since a launcher may run the jobs in other processes


class Sweep(Callback):
    """Notes the sweep's folder in the launching process, which with a remote launcher sees no job."""

    folder: ClassVar[Path | None] = None
    optimised: ClassVar[str | None] = None  # the metric, under Optuna

    def on_multirun_start(self, config: DictConfig, **_: object) -> None:
        Sweep.folder = Path(config.hydra.sweep.dir)
        Sweep.optimised = config.train.monitor if objective.is_optuna(config.hydra.sweeper) else None
        (Sweep.folder / FAILURES).unlink(missing_ok=True)
        if Sweep.optimised:
            (Sweep.folder / objective.RESULTS).unlink(missing_ok=True)
            objective.allow_failed_trials()


def naming_override(arguments: list[str]) -> list[str]:
    """Has Hydra name a job's folder after what is swept, and not after what all jobs share."""
    if not {"-m", "--multirun"} & set(arguments):
        return []
    with loading.explained():
        overrides = OverridesParser.create().parse_overrides([word for word in arguments if is_override(word)])
    shared = [override.key_or_group for override in overrides if not override.is_sweep_override()]
    return [f"hydra.job.config.override_dirname.exclude_keys=[{','.join(shared)}]"]


def run_job(composed: DictConfig, launch: Callable[[Config], int]) -> float | None:
    """Runs the job in a fresh process, since devices, threads and precision cannot be reset. Returns the objective."""
    hydra = HydraConfig.get()
    folder = RunFolder(hydra.runtime.output_dir)
    print(f"\njob {hydra.job.num}: {' '.join(hydra.overrides.task)}", flush=True)
    try:
        config = loading.typed(composed, hydra.overrides.task)
        status = processes.run_in_child(launch, replace(config, run_dir=str(folder.path)))
        error = f"The process ended with status {status}."
    except BadInput as refusal:
        status, error = 2, str(refusal)
        print(f"error: {error}", flush=True)
    if status and (not folder.summary_file.exists() or folder.summary()["status"] == "running"):
        folder.mark("failed", error)
    metrics, optuna = {} if status else folder.summary()["metrics"], objective.is_optuna(hydra.sweeper)
    if optuna and not status and config.train.monitor not in metrics:
        status, error = 2, f"train.monitor={config.train.monitor} is not logged. Choose from: {', '.join(metrics)}."
        print(f"error: {error}", flush=True)
    if status:
        with Path(hydra.sweep.dir, FAILURES).open("a", encoding="utf-8") as failures:
            print(folder.path.name, file=failures)
    value = None if status else metrics.get(config.train.monitor)
    # Optuna's sweeper stops at NaN, and counts what is no number as a failed trial. Others need a number.
    return math.nan if value is None and not optuna else value


def finish(folder: Path) -> int:
    comparison = compare.compare([folder])
    compare.show(comparison)
    if Sweep.optimised:
        print(objective.best_line(folder, Sweep.optimised))
    print(f"see      tensorboard --logdir {RunFolder(folder).quoted}")
    return int((folder / FAILURES).exists() or any(run["status"] != "finished" for run in comparison["runs"]))
