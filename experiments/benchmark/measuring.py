"""Clocks for calls and for whole processes."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    peak_mb: float


def timed(function, *arguments, **named) -> float:
    start = time.perf_counter()
    function(*arguments, **named)
    return time.perf_counter() - start


def python(*arguments, interpreter=sys.executable, verbose=False) -> Cost:
    start, shown = time.perf_counter(), None if verbose else subprocess.DEVNULL
    child = subprocess.Popen([interpreter, *map(str, arguments)], stdout=shown, stderr=shown)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"failed: {arguments}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def command(*arguments) -> Cost:
    return python("-m", "trainer", *arguments)
