"""Timing stretches of a compiled step from inside its graph."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.compiler import variable_outside_trace
from trainer.devices import Devices, on_host
from trainer.internals import tf_private

# To time an accelerator the host must wait for it, so only one update is timed in this many steps or seconds.
STEPS_PER_SAMPLE, SECONDS_PER_SAMPLE = 200, 2.0


class Lap:
    """Each reading is a function with its own variable. TensorFlow would run bare timestamps in program order, and
    so charge a fast replica with a slow one's time."""

    def __init__(self) -> None:
        with tf.init_scope(), on_host():
            self.total = variable_outside_trace(0.0, dtype=tf.float64)
        self.start = tf.function(lambda: self.total.assign_sub(tf.timestamp()), autograph=False)
        self.stop = tf.function(lambda: self.total.assign_add(tf.timestamp()), autograph=False)


class Stopwatch:
    """Times every step, which on a CPU costs next to nothing."""

    def __init__(self, enabled: bool) -> None:
        # TensorFlow refuses to read the clock in a deterministic run.
        self._enabled = enabled and not tf_private.determinism_enabled()
        self._laps: dict[str, Lap] = {}

    def before_block(self, steps: int) -> None:
        """Told how many steps the next call may run."""

    @contextmanager
    def at_step(self, index: tf.Tensor) -> Iterator[None]:
        """What is timed inside belongs to this step of the block."""
        yield

    @contextmanager
    def timing(self, name: str, after: Nest, devices: Sequence[str]) -> Iterator[Callable]:
        """Times from when `after` is ready on `devices`, until what is passed to the yielded function is."""
        if not self._enabled:
            yield lambda result: result
            return
        if name not in self._laps:
            self._laps[name] = Lap()
        lap = self._laps[name]

        def once_ready(tensors: Nest, read_clock: Callable) -> list[tf.Tensor]:
            leaves = [leaf for leaf in tf.nest.flatten(tensors, expand_composites=True) if tf.is_tensor(leaf)]
            with on_host(), tf.control_dependencies(leaves):
                return self._read(read_clock, devices)

        def until(result: Nest) -> Nest:
            once_ready(result, lap.stop)
            return result

        with tf.control_dependencies(once_ready(after, lap.start)):
            yield until

    def _read(self, read_clock: Callable, devices: Sequence[str]) -> list[tf.Tensor]:
        return [read_clock()]

    def take(self, steps: int, steady: bool) -> dict[str, float]:
        """Seconds by name, over the `steps` of the block that has just run."""
        seconds = {name: float(lap.total.numpy()) for name, lap in self._laps.items()}
        with on_host():
            for lap in self._laps.values():
                lap.total.assign(0.0)
        return seconds


class SamplingStopwatch(Stopwatch):
    """Times one update now and then, and lets it stand for the steps until the next."""

    def __init__(self, enabled: bool, devices: Devices, accumulation: int) -> None:
        super().__init__(enabled)
        self._accumulation = accumulation
        self._sampled = range(0)  # steps of the block
        self._due: tf.Tensor | None = None
        self._per_step: dict[str, float] | None = None
        self._steps_since, self._sampled_at = 0, time.monotonic()
        with on_host():
            self._window = tf.Variable([0, 0], dtype=tf.int64, trainable=False)
        self._beacons = {}
        for name in devices.names:
            with tf.device(name):
                self._beacons[name] = tf.Variable(0.0, trainable=False)

    def before_block(self, steps: int) -> None:
        overdue = self._steps_since >= STEPS_PER_SAMPLE or time.monotonic() - self._sampled_at > SECONDS_PER_SAMPLE
        # In the middle of the block: at its start, the input has had a pause in which to catch up.
        first = steps // 2 // self._accumulation * self._accumulation
        self._sampled = range(first, first + self._accumulation) if overdue or self._per_step is None else range(0)
        with on_host():
            self._window.assign([self._sampled.start, self._sampled.stop])

    @contextmanager
    def at_step(self, index: tf.Tensor) -> Iterator[None]:
        with on_host():
            self._due = (self._window[0] <= index) & (index < self._window[1])
        try:
            yield
        finally:
            self._due = None

    def _read(self, read_clock: Callable, devices: Sequence[str]) -> list[tf.Tensor]:
        def once_arrived() -> tf.Tensor:
            # An op on a GPU counts as done once it is launched. A copy to the host waits for all that came before it.
            copies = []
            for name in devices:
                with tf.device(name):
                    copies.append(self._beacons[name].read_value())
            # Grappler would reduce an op whose value nothing reads to a bare dependency, unless it has an effect.
            with on_host(), tf.control_dependencies([tf.raw_ops.Assert(condition=True, data=[0.0, *copies])]):
                return read_clock()

        return [] if self._due is None else [tf.cond(self._due, once_arrived, lambda: tf.zeros([], tf.float64))]

    def take(self, steps: int, steady: bool) -> dict[str, float]:
        seconds, timed = super().take(steps, steady), len(range(self._sampled.start, min(self._sampled.stop, steps)))
        self._steps_since += steps
        if timed and steady:
            self._per_step = {name: total / timed for name, total in seconds.items()}
            self._steps_since, self._sampled_at = 0, time.monotonic()
        return {name: (self._per_step or {}).get(name, 0.0) * steps for name in seconds}


def stopwatch_for(devices: Devices, enabled: bool, accumulation: int) -> Stopwatch:
    return (
        Stopwatch(enabled) if devices.kind == "CPU" or not enabled else SamplingStopwatch(True, devices, accumulation)
    )
