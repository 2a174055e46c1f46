"""Failures that we explain ourselves. Any other exception keeps its traceback."""

import difflib
from collections.abc import Iterable


class TrainerError(Exception):
    """Its message names the cause and the remedy."""


class BadInput(TrainerError, ValueError):
    """A config, file, model or argument that cannot be used as it is."""


class Diverged(TrainerError):
    """The loss or its gradients stopped being finite."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. Not an `Exception`, so that a retry loop around `fit` does not swallow it."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def suggest(word: str, known: Iterable[str]) -> str:
    """The remedy for a name that is not among `known`."""
    names = list(known)
    close = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(names[:40])}."


def first_line(error: BaseException) -> str:
    """Of the cause, which TensorFlow puts after the place where the op was defined."""
    preamble = ("Graph execution error", "Detected at node", "File ", "<stack traces")
    lines = (line.strip() for line in str(error).splitlines())
    return next((line for line in lines if line and not line.startswith(preamble)), repr(error))[:200]
