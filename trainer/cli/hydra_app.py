"""Running a command as a Hydra application, so that Hydra's own flags, launchers and sweepers work."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config import loading
from trainer.config.schema import Config
from trainer.errors import BadInput
from trainer.internals import hydra_private
from trainer.internals.patching import patched

# On import, since a launcher's workers compose each job's config before they call anything of ours.
hydra_private.read_headers_anywhere()
hydra_private.name_undecodable_files()


def run(task: Callable[[DictConfig], Any], arguments: list[str]) -> None:
    loading.register()
    # Hydra reads `sys.argv`, and prints errors its own way unless told otherwise.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    # Its parser takes overrides only in one unbroken row.
    argv = ["trainer", *sorted(arguments, key=is_override)]
    internal = hydra_private.help_without_group("defaults_for")
    with patched(sys, argv=argv), hydra_private.help_as_text(), internal, loading.explained():
        hydra.main(str(loading.CONF), "config", version_base="1.3")(task)()


def resolved(composed: DictConfig) -> DictConfig:
    """While Hydra's own values can still be read. An interpolation that fails is left for `typed` to explain."""
    with suppress(OmegaConfBaseException):
        OmegaConf.resolve(composed)
    return composed


def is_override(word: str) -> bool:
    return word.startswith("~") or ("=" in word and not word.startswith("-"))


def config_of(arguments: list[str]) -> Config | None:
    """The config of a command that runs once, or None if Hydra has answered a flag such as `--help` itself."""
    found: list[DictConfig] = []
    run(lambda composed: found.append(resolved(composed)), arguments)
    if len(found) > 1:
        raise BadInput("Only training sweeps. Drop -m, and run this command once for each choice.")
    return loading.typed(found[0], arguments) if found else None
