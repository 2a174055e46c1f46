"""What we need of Hydra that it does not make public. Nothing here loads TensorFlow."""

import argparse
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

from hydra._internal import utils
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource

from trainer.internals.patching import patched

_read_header, _load_config = ConfigSource._get_header_dict, ConfigRepository.load_config


def read_headers_anywhere() -> None:
    """Hydra overlooks `# @package` behind a comment, a `---` or the byte-order mark that Windows editors write."""

    def read(config_text: str) -> dict[str, str | None]:
        return _read_header("\n".join(re.findall(r"^\ufeff?(#\s*@package .*)", config_text, re.MULTILINE)))

    ConfigSource._get_header_dict = staticmethod(read)  # type: ignore[method-assign]


def name_undecodable_files() -> None:
    """Hydra reads a config file as UTF-8, and its error for any other does not name the file."""

    def load(repository: ConfigRepository, config_path: str) -> Any:
        try:
            return _load_config(repository, config_path)
        except UnicodeDecodeError:
            raise HydraException(f"The config file {config_path} is not UTF-8 text. Save it as UTF-8.") from None

    ConfigRepository.load_config = load  # type: ignore[method-assign, assignment]


@contextmanager
def outside_any_application() -> Iterator[None]:
    """Hydra can be initialised once in a process, and the caller may be a Hydra application itself."""
    with patched(GlobalHydra.instance(), hydra=None):
        yield


class _ParserWithTextHelp(argparse.ArgumentParser):
    def add_argument(self, *flags: str, help: object = "", **options: Any) -> argparse.Action:
        return super().add_argument(*flags, help=str(help), **options)


@contextmanager
def help_without_group(hidden: str) -> Iterator[None]:
    every = Hydra.list_all_config_groups

    def listed(hydra: Hydra, parent: str = "") -> list[str]:
        return [group for group in every(hydra, parent) if group != hidden]

    Hydra.list_all_config_groups = listed  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        Hydra.list_all_config_groups = every  # type: ignore[method-assign]


def help_as_text() -> AbstractContextManager[None]:
    """Hydra 1.3 gives one flag a lazy object as its help, which argparse refuses since Python 3.14."""
    return patched(utils, argparse=SimpleNamespace(ArgumentParser=_ParserWithTextHelp))
