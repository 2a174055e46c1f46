"""Runs side by side. It reads JSON and YAML as data, and does not load TensorFlow."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

from trainer.aliases import Json, Record
from trainer.compilation.plan import mode_label
from trainer.config.schema import ASKED, flatten
from trainer.config.targets import short_name
from trainer.errors import BadInput
from trainer.reports import text
from trainer.storage.run_folder import RunFolder

# Step times mean the same only where these are equal.
COMPARABLE_BY = {
    "hardware": lambda summary: summary.get("hardware"),
    "batch size": lambda summary: summary.get("effective", {}).get("batch_size"),
    "data": lambda summary: summary.get("identity", {}).get("data or batch size"),
    "model": lambda summary: summary.get("identity", {}).get("model"),
}
SET_BY = {"data": ("data.",), "model": ("model.", "loss", "train.freeze")}
# The plan column says what these came to.
SHOWN_AS_PLAN = tuple(f"compile.{key}" for key in ("measure", "run_eagerly", "jit_compile", "xla_reach"))


def break_even(base_compile: float, base_ms: float, compile_seconds: float, step_ms: float) -> int | None:
    """The steps after which a faster plan has won back its longer compiling."""
    return math.ceil(max(compile_seconds - base_compile, 0) * 1e3 / (base_ms - step_ms)) if step_ms < base_ms else None


def find_runs(paths: Sequence[str | Path]) -> list[Path]:
    found: list[Path] = []
    for path in map(Path, paths):
        below = sorted((file.parent for file in path.rglob("summary.json")), key=_naturally)
        if not below:
            raise BadInput(f"There is no run in {path}. Name a run's folder, or a folder that holds some.")
        found += below
    return list(dict.fromkeys(found))


def _naturally(path: Path) -> list[tuple[int, str]]:
    """A sweep's folders start with the job's number."""
    return [(int(head) if (head := part.partition("-")[0]).isdigit() else -1, part) for part in path.parts]


def compare(paths: Sequence[str | Path]) -> Record:
    loaded, notes = [], []
    for path in find_runs(paths):
        folder = RunFolder(path)
        try:
            summary = folder.summary()
            loaded.append((path, summary, flatten(folder.config(whole=False)) if folder.config_file.exists() else {}))
        except BadInput as error:
            notes.append(f"Left out: {error}")
    if not loaded:
        raise BadInput(notes[0].removeprefix("Left out: "))
    configs = [config for _, _, config in loaded if config]
    keys = dict.fromkeys(key for config in configs for key in config if key != "run_dir")
    differing = [
        key for key in keys if not key.endswith(ASKED) and len({repr(config.get(key)) for config in configs}) > 1
    ]
    measured = [(summary, config) for _, summary, config in loaded if (summary.get("step_ms") or {}).get("median")]
    timed = [summary for summary, _ in measured]
    found = {name for pair in itertools.combinations(measured, 2) for name in _apart(*pair)}
    if apart := [name for name in COMPARABLE_BY if name in found]:
        notes.append(f"These runs are not comparable in speed: they differ in {', '.join(apart)}.")
    runs = [
        {"run": str(path), "settings": {key: config.get(key) for key in differing}, **_figures(summary, timed)}
        for path, summary, config in loaded
    ]
    return {"runs": runs, "comparable": not apart, "notes": notes}


def _apart(one: tuple[Record, Record], other: tuple[Record, Record]) -> set[str]:
    """What two runs, each a summary and a flat config, differ in.

    The data's digest also follows the batch size and the seed, which picks the rows to hold out. The model's follows
    the data that it standardises by. Where one of those explains a digest, the config decides.
    """
    (summary, config), (other_summary, other_config) = one, other
    apart = {name for name, value in COMPARABLE_BY.items() if value(summary) != value(other_summary)}
    if not apart:
        return apart
    changed = [key for key in config | other_config if config.get(key) != other_config.get(key)]
    configured = "model._target_" in config  # and not by a script, of which the config says nothing
    reseeded = configured and "seed" in changed
    explained = {"data": reseeded or "batch size" in apart, "model": reseeded or (configured and "data" in apart)}
    return apart - {
        name for name, keys in SET_BY.items() if explained[name] and not any(key.startswith(keys) for key in changed)
    }


def _figures(summary: Record, timed: list[Record]) -> Record:
    """Speed-up and break-even are over the first run that has a step time."""
    kept = ("status", "steps", "step_ms", "compile_seconds", "peak_memory_mb", "metrics", "effective", "error")
    figures = {key: summary.get(key) for key in kept} | {"speedup": None, "break_even_steps": None}
    if step_ms := (summary.get("step_ms") or {}).get("median"):
        base_ms, base_compile = timed[0]["step_ms"]["median"], timed[0].get("compile_seconds") or 0
        figures["speedup"] = base_ms / step_ms
        figures["break_even_steps"] = break_even(base_compile, base_ms, summary.get("compile_seconds") or 0, step_ms)
    return figures


def _plan(effective: Record) -> str:
    return mode_label(*map(effective.get, ("run_eagerly", "xla_reach", "jit_compile"))) if effective else ""


def _columns(settings: list[Record]) -> dict[str, list[Json]]:
    """By heading. A group's `_target_` stands for the keys that merely come with it, such as a convnet's filters."""
    values = {key: [one[key] for one in settings] for key in settings[0] if key not in SHOWN_AS_PLAN}
    columns = {}
    for key, column in values.items():
        group, _, name = key.partition(".")
        if name == "_target_":
            short = {target: short_name(target) for target in map(str, filter(None, column))}
            distinct = len(set(short.values())) == len(short)
            columns[group] = [short.get(str(target)) for target in column] if distinct else column
        elif not _comes_with(values.get(f"{group}._target_"), column):
            columns[key] = column
    return columns


def _comes_with(targets: list[Json] | None, column: list[Json]) -> bool:
    if targets is None or len({repr(value) for value in column if value is not None}) > 1:
        return False
    return len(set(map(repr, zip(targets, column, strict=True)))) == len(set(map(repr, targets)))


def show(comparison: Record) -> None:
    runs = comparison["runs"]
    settings = _columns([run["settings"] for run in runs])
    metrics = list(dict.fromkeys(name for run in runs for name in run["metrics"] or {}))
    metrics = [name for name in metrics if name.startswith("val_")] or metrics
    timing = ["step ms", "p95 ms", "speed-up", "compile s", "break-even", "memory MB"]
    rows = [
        [
            Path(run["run"]).name,
            run["status"],
            _plan(run["effective"]),
            *(column[row] for column in settings.values()),
            *((run["step_ms"] or {}).get(key) for key in ("median", "p95")),
            *(run[key] for key in ("speedup", "compile_seconds", "break_even_steps")),
            max((run["peak_memory_mb"] or {}).values(), default=None),
            *((run["metrics"] or {}).get(name) for name in metrics),
        ]
        for row, run in enumerate(runs)
    ]
    console = text.console()
    console.print(text.table(None, ["run", "status", "plan", *settings, *timing, *metrics], rows))
    for note in comparison["notes"]:
        console.print(note, soft_wrap=True)
