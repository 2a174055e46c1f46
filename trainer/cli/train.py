"""Training, sweeping and resuming."""

import argparse
import signal
from dataclasses import replace

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from trainer.cli import hydra_app, processes, quiet, sweep
from trainer.config import loading
from trainer.config.schema import Config
from trainer.errors import BadInput
from trainer.storage.run_folder import RunFolder, new_path


def train(arguments: list[str]) -> int:
    single: list[DictConfig] = []
    sweep.Sweep.folder, sweep.Sweep.failures = None, 0

    def task(composed: DictConfig) -> float | None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            return sweep.run_job(composed, launch)
        # It runs once Hydra is done, so that the user's errors come with no frames of Hydra's.
        single.append(hydra_app.resolved(composed))
        return None

    hydra_app.run(task, [*arguments, *sweep.naming_override(arguments)])
    if single:
        return launch(loading.typed(single[0]))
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
    # A new length takes the place of the old one, whichever key gave that.
    given = {override.partition("=")[0] for override in options.overrides}
    for key, other in (("epochs", "steps"), ("steps", "epochs")):
        if f"train.{key}" in given and f"train.{other}" not in given:
            setattr(config.train, other, None)
    return launch(replace(config, run_dir=str(folder.path)), resuming=True)


def launch(config: Config, resuming: bool = False) -> int:
    if workers := config.distribute.local_workers:
        config = replace(config, run_dir=config.run_dir or str(new_path(config)))
        return processes.run_local_workers(workers, run_here, config, resuming)
    return run_here(config, resuming)


def run_here(config: Config, resuming: bool) -> int:
    folder = RunFolder(config.run_dir or new_path(config))
    is_new, alone = not folder.path.exists(), config.distribute.strategy != "multi_worker"
    if alone:
        # Before TensorFlow loads, so that a refusal comes at once.
        folder.claim(config, resuming)
    try:
        devices = quiet.start(config)
        from trainer.configured import job_of
        from trainer.run import Run

        if not alone:
            folder = RunFolder(devices.from_chief(str(folder.path)))
            if devices.is_chief:
                folder.claim(config, resuming)
        run = Run(config, devices, folder, verbose=1)
        run.signals.second_interrupt = signal.SIG_DFL
        run.train(lambda: job_of(config, devices))
    finally:
        if is_new:
            folder.remove_if_empty()
        folder.release()
    return 0
