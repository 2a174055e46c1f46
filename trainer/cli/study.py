"""`tune` and `explain`: looking at a model's step without training it."""

import concurrent.futures
import multiprocessing
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.aliases import Record
from trainer.cli import hydra_app, quiet
from trainer.compilation.plan import Plan
from trainer.config.schema import Config
from trainer.errors import BadInput
from trainer.reports import text
from trainer.run.folders import new_path
from trainer.storage import files

if TYPE_CHECKING:
    from trainer.engine.prepared import Prepared
    from trainer.tuning.trials import Trial


@contextmanager
def _prepared(config: Config) -> Iterator[Prepared]:
    if config.distribute.strategy == "multi_worker":
        raise BadInput("This command studies one machine's devices. Use distribute=single or distribute=mirrored.")
    devices = quiet.start(config)
    from trainer.run.configured import job_of
    from trainer.run.job import prepare
    from trainer.run.startup import process_settings

    with process_settings(config, devices):
        yield prepare(config, job_of(config, devices), devices)


def _save(config: Config, command: str, report: Record, markdown: str, texts: dict[str, str]) -> None:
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
    with _prepared(config) as ready:
        from trainer.diagnostics import explanation
        from trainer.diagnostics.explain import explain as explain_plan
        from trainer.tuning.opening import likely_plan

        plan, how = likely_plan(config, ready)
        print(f"plan     {plan} ({how})")
        report, texts = explain_plan(ready, plan)
    explanation.show(report)
    print()
    _save(config, "explain", report, explanation.markdown(report), texts)


def tune(arguments: list[str]) -> None:
    if (config := hydra_app.config_of(arguments)) is None:
        return
    with _prepared(config) as ready:
        from trainer.reports import announcements
        from trainer.tuning import cache, opening, survey

        print(
            f"Racing plans for a run of {ready.situation.steps:,} steps on {', '.join(ready.session.devices.labels)}.",
            flush=True,
        )
        trials, winner = survey.race_all(opening.plans_that_fit(config, ready), ready)
        beaten = [trial.plan.measured() for trial in trials if trial is not winner]
        # A run a quarter as long as this one would be is near enough.
        found = cache.Remembered(winner.plan.measured(), ready.situation.steps / 4, beaten)
        cache.write(config, cache.key(config, ready), ready, found)
        settings = survey.process_settings_to_try(config.compile, ready.situation.device, winner.plan)
    # The winner runs once more alone, so that each of these is compared with a process like its own.
    apart = [_in_fresh_process(config, winner.plan, one) for one in [{}, *settings]] if settings else []
    best = survey.best_process(apart)
    trials += apart
    text.console().print(text.table(None, announcements.TRIAL_COLUMNS, announcements.trial_rows(trials)))
    memory = {trial.label: trial.memory_mb for trial in trials if trial.memory_mb}
    text.console().print(text.table(None, *announcements.memory_table(memory)))
    pins = [*winner.plan.overrides(), *best]
    print(f"pin it   {shlex.join(pins)}")
    report = {"trials": [trial.record() | {"label": trial.label} for trial in trials], "overrides": pins}
    markdown = f"{announcements.trials_markdown(trials)}\n\n{text.markdown(*announcements.memory_table(memory))}"
    _save(config, "tune", report, markdown, {})


def _in_fresh_process(config: Config, plan: Plan, settings: Record) -> Trial:
    changed = replace(config, compile=replace(config.compile, **settings))
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        trial = pool.submit(_time_alone, changed, plan).result()
    trial.process = [f"compile.{key}={value!r}" for key, value in settings.items()]
    return trial


def _time_alone(config: Config, plan: Plan) -> Trial:
    with _prepared(config) as ready:
        from trainer.tuning.survey import time_alone

        return time_alone(config.compile, ready, plan)
