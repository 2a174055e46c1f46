"""What we need of Hydra that it does not make public. Nothing here loads TensorFlow."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.core.global_hydra import GlobalHydra
from hydra.plugins.config_source import ConfigSource

from trainer.internals.patching import patched

_read_header = ConfigSource._get_header_dict


def read_headers_anywhere() -> None:
    """Hydra overlooks `# @package` behind a comment, a `---` or the byte-order mark that Windows editors write."""

    def read(config_text: str) -> dict[str, str | None]:
        return _read_header("\n".join(re.findall(r"^\ufeff?(#\s*@package .*)", config_text, re.MULTILINE)))

    ConfigSource._get_header_dict = staticmethod(read)  # type: ignore[method-assign]


@contextmanager
def outside_any_application() -> Iterator[None]:
    """Hydra can be initialised once in a process, and the caller may be a Hydra application itself."""
    with patched(GlobalHydra.instance(), hydra=None):
        yield
