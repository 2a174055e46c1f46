"""Picks the command."""

import importlib
import os
import sys

from trainer.cli.status import exit_status
from trainer.errors import BadInput, suggest

# Each command's module is imported only when it runs, so that `--help` and `compare` start at once.
COMMANDS = {
    "tune": "study",
    "explain": "study",
    "compare": "runs",
    "resume": "train",
    "evaluate": "runs",
    "predict": "runs",
    "export": "runs",
    "doctor": "doctor",
}


def main() -> None:
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    return exit_status(lambda: _dispatch(arguments))


def _dispatch(arguments: list[str]) -> int | None:
    os.environ["KERAS_BACKEND"] = "tensorflow"
    first = arguments[0] if arguments else ""
    if first in COMMANDS:
        return getattr(importlib.import_module(f"trainer.cli.{COMMANDS[first]}"), first)(arguments[1:])
    if first.isalpha():
        raise BadInput(f"{first} is not a command, nor an override like key=value. {suggest(first, COMMANDS)}")
    return importlib.import_module("trainer.cli.train").train(arguments)
