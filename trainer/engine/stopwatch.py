"""Timing stretches of a compiled step from inside its graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from trainer import private
from trainer.compilation.compiler import variable_outside_trace


class Lap:
    """Each reading is a function with its own variable. TensorFlow would run bare timestamps in program order, and
    so charge a fast replica with a slow one's time."""

    def __init__(self) -> None:
        with tf.init_scope(), tf.device("CPU:0"):
            self.total = variable_outside_trace(0.0, dtype=tf.float64)
        self.start = tf.function(lambda: self.total.assign_sub(tf.timestamp()), autograph=False)
        self.stop = tf.function(lambda: self.total.assign_add(tf.timestamp()), autograph=False)


class Stopwatch:
    def __init__(self, enabled: bool) -> None:
        # TensorFlow refuses to read the clock in a deterministic run.
        self._enabled = enabled and not private.determinism_enabled()
        self._laps: dict[str, Lap] = {}

    @contextmanager
    def timing(self, name: str, after: Any) -> Iterator[Callable]:
        """Times from when `after` is ready until what is passed to the yielded function is."""
        if not self._enabled:
            yield lambda result: result
            return
        if name not in self._laps:
            self._laps[name] = Lap()
        lap = self._laps[name]

        def until(result: Any) -> Any:
            _once_ready(result, lap.stop)
            return result

        with tf.control_dependencies([_once_ready(after, lap.start)]):
            yield until

    def take(self) -> dict[str, float]:
        """Seconds by name since the last call."""
        seconds = {name: float(lap.total.numpy()) for name, lap in self._laps.items()}
        for lap in self._laps.values():
            lap.total.assign(0.0)
        return seconds


def _once_ready(tensors: Any, read_clock: Callable) -> tf.Tensor:
    """A GPU op counts as done once it is launched. Copying one of its numbers to the host waits for the work."""
    leaves = [leaf for leaf in tf.nest.flatten(tensors, expand_composites=True) if tf.is_tensor(leaf)]
    arrived = [_on_host(leaf) if "GPU" in leaf.device and leaf.dtype.is_floating else leaf for leaf in leaves]
    with tf.device("CPU:0"), tf.control_dependencies(arrived):
        return read_clock()


def _on_host(tensor: tf.Tensor) -> tf.Tensor:
    with tf.device(tensor.device):
        first = tf.reshape(tensor, [-1])[:1]
    # Grappler would reduce an op whose value nothing reads to a bare dependency, unless it has an effect.
    with tf.device("CPU:0"):
        return tf.raw_ops.Assert(condition=True, data=[first])
