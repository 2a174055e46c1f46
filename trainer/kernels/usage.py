"""Noting what a trace really uses, so that a run can say what ran."""

from collections.abc import Iterator
from contextlib import contextmanager


class Usage:
    """Names of what is used go to the innermost recording, if there is one."""

    def __init__(self) -> None:
        self._open: list[set[str]] = []

    @contextmanager
    def recording(self, names: set[str]) -> Iterator[None]:
        self._open.append(names)
        try:
            yield
        finally:
            self._open.pop()

    def note(self, name: str) -> None:
        for names in self._open[-1:]:
            names.add(name)
