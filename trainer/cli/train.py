"""Training, sweeping and resuming."""

import argparse
from contextlib import nullcontext
from dataclasses import replace

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from trainer.cli import hydra_app, objective, processes, quiet, sweep
from trainer.config import loading
from trainer.config.schema import Config
from trainer.errors import BadInput
from trainer.run import lengths
from trainer.run.launching import train_configured
from trainer.storage.run_folder import RunFolder


def train(arguments: list[str]) -> int:
    single: list[DictConfig] = []
    sweep.Sweep.folder = None
    objective.follow_the_monitor()

    def task(composed: DictConfig) -> float | None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            return sweep.run_job(composed, launch)
        # It runs once Hydra is done, so that the user's errors come with no frames of Hydra's.
        single.append(hydra_app.resolved(composed))
        return None

    naming = sweep.naming_override(arguments)  # for sweeps only
    with objective.perhaps_without_a_best(), processes.stopping_jobs_first() if naming else nullcontext():
        hydra_app.run(task, [*arguments, *naming])
    if single:
        return launch(loading.typed(single[0], arguments))
    return sweep.finish(sweep.Sweep.folder) if sweep.Sweep.folder else 0


def resume(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("trainer resume", description="Continue a run from its last checkpoint.")
    parser.add_argument("run", help="the run's folder")
    parser.add_argument("overrides", nargs="*", help="such as train.epochs=40, compile=xla or distribute=mirrored")
    options = parser.parse_args(arguments)
    folder = RunFolder.existing(options.run)
    saved = folder.config()
    if not saved.get("model"):
        raise BadInput(f"{folder.path} was made by trainer.fit. Run that script again, with the same run_dir.")
    config = loading.amend(saved, options.overrides)
    train = lengths.amended(config.train, options.overrides)
    return launch(replace(config, train=train, run_dir=str(folder.path)), resuming=True)


def launch(config: Config, resuming: bool = False) -> int:
    if workers := config.distribute.local_workers:
        return processes.run_local_workers(workers, run_here, config, resuming)
    return run_here(config, resuming)


def run_here(config: Config, resuming: bool) -> int:
    train_configured(config, resuming, quiet.start)
    return 0
