"""A run's folder: its name, its lock and its small files. docs/runs.md describes the format."""

import json
import os
import shlex
from dataclasses import asdict
from pathlib import Path

import filelock
import yaml

from trainer.aliases import Record
from trainer.config.environment import without_secrets
from trainer.config.presets import uses_preset
from trainer.config.schema import Config, flatten
from trainer.errors import BadInput
from trainer.storage import earlier_releases, files

FORMAT = 1
GROUPS = ("model", "data", "optimizer", "schedule", "compile", "distribute", "train")
# A run may go on with other values for these. Any other key decides what its state means.
RESUMABLE = (
    *("compile.", "distribute.", "checkpoint.", "profile."),
    *("train.epochs", "train.steps", "train.patience", "data.path", "imports", "deterministic"),
    "optimizer._asked_",  # earlier releases did not note it
)


class RunFolder:
    """The paths in a run's folder, its summary and config as plain data, and its lock."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.yaml"
        self.summary_file = self.path / "summary.json"
        self.data_file = self.path / "data.json"
        self.log_file = self.path / "train.log"
        self.model_file = self.path / "model.keras"
        self.weights_file = self.path / "model.weights.h5"
        self.checkpoints = self.path / "checkpoints"
        self._lock = filelock.FileLock(self.path / ".lock", timeout=0)

    @classmethod
    def existing(cls, path: str | Path) -> RunFolder:
        folder = cls(path)
        if not folder.summary_file.is_file():
            raise BadInput(f"{path} is not a run: it has no summary.json. Name one of the folders in runs/.")
        folder.summary()
        return folder

    def summary(self) -> Record:
        try:
            summary = json.loads(self.summary_file.read_text(encoding="utf-8"))
            newer = summary["format"] > FORMAT
            if not newer and not _is_summary(summary):
                raise ValueError
        except OSError, ValueError, LookupError, TypeError:
            raise BadInput(
                f"{self.summary_file} is damaged, or is not a run's summary. Restore it, or choose another folder."
            ) from None
        if newer:
            raise BadInput(
                f"{self.path} has format {summary['format']}, and this release reads up to {FORMAT}. Upgrade trainer."
            )
        return summary

    def config(self, whole: bool = True) -> Record:
        """As plain data: nothing in it is interpolated or instantiated."""
        try:
            loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
            config = dict(yaml.load(self.config_file.read_text(encoding="utf-8"), loader))
            # Cut short, it is still YAML, and would score another split under the default seed. `run_dir` comes last.
            if whole and not ("run_dir" in config and all(isinstance(config.get(key), dict) for key in GROUPS)):
                raise ValueError
        except OSError, yaml.YAMLError, TypeError, ValueError:
            raise BadInput(f"{self.config_file} is missing or damaged. Restore it from a copy.") from None
        return earlier_releases.upgraded(config, self.data_file) if whole else config

    def has_results(self) -> bool:
        return self.model_file.exists() or self.weights_file.exists() or any(self.checkpoints.glob("step-*"))

    def claim(self, config: Config, resuming: bool) -> None:
        """Take the folder for this process, unless that could spoil another run or somebody's files."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise BadInput(f"Another process is training in {self.path}. Stop it, or choose another run_dir.") from None
        except OSError as error:
            raise BadInput(f"Cannot write to {self.path}: {error.strerror}. Choose another run_dir.") from None
        try:
            self._check(config, resuming)
        except BaseException:
            self.release()
            raise

    def _check(self, config: Config, resuming: bool) -> None:
        if not self.summary_file.exists():
            ours = (
                self.config_file,
                self.data_file,
                self.log_file,
                self.model_file,
                self.weights_file,
                self.checkpoints,
            )
            if taken := [path.name for path in ours if path.exists()]:
                raise BadInput(f"{self.path} is no run, but holds {taken[0]}. Choose another run_dir.")
            return
        self.summary()
        if not self.has_results():
            return
        if not any(self.checkpoints.glob("step-*")):
            raise BadInput(f"{self.path} holds a trained model and no checkpoint to resume. Choose another run_dir.")
        before, now = flatten(self.config()), flatten(_as_saved(config))
        changed = [key for key in {**before, **now} if before.get(key) != now.get(key) and key != "run_dir"]
        changed = [key for key in changed if not earlier_releases.differs_by_release_alone(key, before, now)]
        if fixed := [key for key in changed if not key.startswith(RESUMABLE)]:
            key = fixed[0]
            raise BadInput(
                f"{self.path} was trained with {key}={before.get(key)}, so it cannot go on with {key}={now.get(key)}. "
                "Start a new run in another run_dir."
            )
        if changed and not resuming:
            raise BadInput(
                f"{self.path} holds a run with another {changed[0]}. Choose another run_dir, or change that run with: "
                f"trainer resume {self.quoted} {changed[0]}=..."
            )

    @property
    def quoted(self) -> str:
        return shlex.quote(str(self.path))

    def release(self) -> None:
        self._lock.release()

    def remove_if_empty(self) -> None:
        if (
            self.path.is_dir()
            and self._lock.is_locked
            and [entry.name for entry in self.path.iterdir()] in ([], [".lock"])
        ):
            (self.path / ".lock").unlink(missing_ok=True)
            self.path.rmdir()

    def write_config(self, config: Config) -> None:
        files.write_text(self.config_file, yaml.safe_dump(_as_saved(config), sort_keys=False, allow_unicode=True))

    def write_summary(self, summary: Record) -> None:
        files.write_json(
            self.summary_file, {"format": FORMAT, **summary, "error": without_secrets(summary.get("error"))}
        )

    def mark(self, status: str, error: str) -> None:
        before = self.summary() if self.summary_file.exists() else {"steps": 0, "metrics": {}}
        self.write_summary(before | {"status": status, "error": error})


def _is_summary(summary: Record) -> bool:
    tables = ("metrics", "step_ms", "peak_memory_mb", "effective", "identity")
    return "status" in summary and all(isinstance(summary.get(key, {}), dict) for key in tables)


def _as_saved(config: Config) -> Record:
    """With absolute paths to its inputs, so that the run can be resumed from any folder."""
    saved = asdict(config)
    model_path = "name" if uses_preset(config) else "path"
    for group, key in (("data", "path"), ("model", model_path), ("train", "initial_weights")):
        value = saved[group].get(key)
        if isinstance(value, str) and os.path.exists(os.path.expanduser(value)):
            saved[group][key] = os.path.abspath(os.path.expanduser(value))
    return without_secrets(saved)
