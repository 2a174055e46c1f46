"""Putting off the libraries that Keras imports for plots and audio, which are a third of its loading time."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import ModuleType

RARELY_USED = ("scipy.signal", "matplotlib.pyplot", "IPython")


class _NotYetImported(ModuleType):
    """Imports the real module when it is first used. `importlib`'s lazy loader would do so at an `import` already."""

    def __getattr__(self, name: str) -> object:
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextmanager
def until_first_use() -> Iterator[None]:
    """Whoever imports one of them afterwards gets the real module."""
    installed = [name for name in RARELY_USED if find_spec(name.partition(".")[0])]
    stand_ins = [_NotYetImported(name) for name in installed if name not in sys.modules]
    sys.modules.update({module.__name__: module for module in stand_ins})
    try:
        yield
    finally:
        for module in stand_ins:
            module.withdraw()
