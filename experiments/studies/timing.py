"""What the studies share: timing functions in turns, and printing a table."""

import time
from collections.abc import Callable

from trainer.cli.quiet import load_tensorflow
from trainer.reports import text

load_tensorflow()


def best_ms(functions: list[Callable[[], object]], seconds: float = 0.05, rounds: int = 5) -> list[float]:
    """Each function must wait for its device, as `.numpy()` does. The first call, which compiles, is not timed."""
    best = [float("inf")] * len(functions)
    for function in functions:
        function()
    for _ in range(rounds):
        for number, function in enumerate(functions):
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                function()
                calls += 1
            best[number] = min(best[number], elapsed / calls * 1e3)
    return best


def modes(function: Callable) -> dict[str, Callable]:
    import tensorflow as tf

    return {"eager": function, "tf.function": tf.function(function), "XLA": tf.function(function, jit_compile=True)}


def show(title: str, columns: list[str], rows: list[list]) -> None:
    text.console().print(text.table(title, columns, rows))
