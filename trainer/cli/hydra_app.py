"""Running a command as a Hydra application, so that Hydra's own flags, launchers and sweepers work."""

import os
import sys
from collections.abc import Callable
from typing import Any

import hydra
from omegaconf import DictConfig

from trainer.config import loading
from trainer.config.schema import Config
from trainer.errors import BadInput
from trainer.patching import patched


def run(task: Callable[[DictConfig], Any], arguments: list[str]) -> None:
    loading.register()
    # Hydra reads `sys.argv`, and prints errors its own way unless told otherwise.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    with patched(sys, argv=["trainer", *_flags_first(arguments)]), loading.explained():
        hydra.main(str(loading.CONF), "config", version_base="1.3")(task)()


def _flags_first(arguments: list[str]) -> list[str]:
    """Hydra's parser takes overrides only in one unbroken row."""
    return sorted(arguments, key=lambda word: word.startswith("~") or ("=" in word and word[0] != "-"))


def config_of(arguments: list[str]) -> Config | None:
    """The config of a command that runs once, or None if Hydra has answered a flag such as `--help` itself."""
    found: list[Config] = []
    run(lambda composed: found.append(loading.typed(composed)), arguments)
    if len(found) > 1:
        raise BadInput("Only training sweeps. Drop -m, and run this command once for each choice.")
    return found[0] if found else None
