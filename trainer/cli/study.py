"""`tune` and `explain`: looking at a model's step without training it."""

import concurrent.futures
import multiprocessing
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainer.cli import hydra_app, quiet
from trainer.config.schema import Config
from trainer.errors import BadInput
from trainer.reports import text
from trainer.storage import files
from trainer.storage.run_folder import new_path


@contextmanager
def _space(config: Config) -> Iterator[Any]:
    if config.distribute.strategy == "multi_worker":
        raise BadInput("This command studies one machine's devices. Use distribute=single or distribute=mirrored.")
    devices = quiet.start(config)
    from trainer.configured import job_of
    from trainer.job import prepare, process_settings
    from trainer.tuning.candidates import Space

    with process_settings(config, devices):
        yield Space(config.compile, prepare(config, job_of(config, devices), devices))


def _save(config: Config, command: str, report: Any, markdown: str, texts: dict[str, str]) -> None:
    from trainer.reports.events import EventFile

    folder = Path(config.run_dir or f"{new_path(config)}-{command}").expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files.write_json(folder / f"{command}.json", report)
    except OSError as error:
        raise BadInput(f"Cannot write to {folder}: {error.strerror}. Choose another run_dir.") from None
    for name, content in texts.items():
        files.write_text(folder / name, content)
    events = EventFile(folder)
    events.text(command, markdown)
    events.close()
    print(f"saved    {', '.join([f'{command}.json', *texts])}")
    print(f"see      tensorboard --logdir {shlex.quote(str(folder))}")


def explain(arguments: list[str]) -> None:
    if (config := hydra_app.config_of(arguments)) is None:
        return
    with _space(config) as space:
        from trainer.reports import explanation
        from trainer.tuning.choice import likely_plan
        from trainer.tuning.explain import explain as explain_plan

        plan, how = likely_plan(config, space)
        print(f"plan     {plan} ({how})")
        report, texts = explain_plan(space, plan)
    explanation.show(report)
    print()
    _save(config, "explain", report, explanation.markdown(report), texts)


def tune(arguments: list[str]) -> None:
    if (config := hydra_app.config_of(arguments)) is None:
        return
    with _space(config) as space:
        from trainer.reports import announcements
        from trainer.tuning import cache, survey

        print(
            f"Racing plans for a run of {space.steps:,} steps on {', '.join(space.session.devices.labels)}.", flush=True
        )
        trials, winner = survey.race_all(space)
        cache.write(config, cache.key(config, space), winner.plan.measured())
        settings = survey.process_settings_to_try(space, winner.plan)
    # The winner runs once more alone, so that each of these is compared with a process like its own.
    apart = [_in_fresh_process(config, winner.plan.measured(), one) for one in [{}, *settings]] if settings else []
    best = survey.best_process(apart)
    trials += apart
    text.console().print(text.table(None, announcements.TRIAL_COLUMNS, announcements.trial_rows(trials)))
    pins = [*winner.plan.overrides(), *best]
    print(f"pin it   {shlex.join(pins)}")
    report = {"trials": [asdict(trial) | {"label": trial.label} for trial in trials], "overrides": pins}
    _save(config, "tune", report, announcements.trials_markdown(trials), {})


def _in_fresh_process(config: Config, choices: dict[str, Any], settings: dict[str, Any]) -> Any:
    changed = replace(config, compile=replace(config.compile, **settings))
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        trial = pool.submit(_time_alone, changed, choices).result()
    trial.process = [f"compile.{key}={value!r}" for key, value in settings.items()]
    return trial


def _time_alone(config: Config, choices: dict[str, Any]) -> Any:
    with _space(config) as space:
        from trainer.tuning.survey import time_alone

        return time_alone(space, choices)
