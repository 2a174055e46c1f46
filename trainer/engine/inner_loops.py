"""The counted loops that run a block of steps in one call, over arrays and over a stream."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.compiler import Compiler
from trainer.data.batches import leaves_of
from trainer.devices import on_host
from trainer.engine.step import Step
from trainer.feeds.arrays import ArrayReader, Cursors
from trainer.feeds.shards import Shard, shapes_of, shard_bounds
from trainer.feeds.stream import StreamReader, Upcoming


class Tally(NamedTuple):
    """What a loop has done so far."""

    steps: tf.Tensor
    healthy: tf.Tensor
    examples: tf.Tensor  # of this worker
    shapes: tf.Tensor | None  # the sizes of every shard's leaves, one after another, where they matter
    last: Sequence[tf.experimental.Optional] = ()  # the stream's batch that it stopped at, if it still has that


class InnerLoops:
    """The host runs these loops, and keeps their counters, so that it never has to ask a device whether to go on."""

    def __init__(self, step: Step, compiler: Compiler, spec: Nest) -> None:
        plan = compiler.plan
        self._step, self._spec, self._devices = step, spec, step.replicas.devices
        self._cursors, self._compiler = Cursors(self._devices), compiler
        # XLA's own loop is the exception: it runs on the device, and asks at every step.
        self.device = self._devices.on_first if plan.loop_in_xla else on_host
        # Otherwise an accelerator runs a block that has diverged to its end, with updates off.
        self.leave_at_once = plan.loop_in_xla or self._devices.kind == "CPU"
        # XLA compiles anew for each shape, without a word, so the loop notes the shapes that it met.
        self._notes_shapes = plan.model_in_xla and not all(leaf.shape.is_fully_defined() for leaf in leaves_of(spec))

    def _run_step(self, index: tf.Tensor, shards: list[Shard]) -> tf.Tensor:
        """Returns whether the loop should go on."""
        with self._step.stopwatch.at_step(index), self._devices.on_first():
            healthy = self._step(shards)
        self._compiler.after_step()
        if self.leave_at_once:
            return healthy
        # The host goes on once the step is launched, without its result.
        with on_host(), tf.control_dependencies([healthy]):
            return tf.identity(tf.constant(True))

    def over_arrays(self, reader: ArrayReader, count: tf.Tensor) -> Tally:
        def body(index: tf.Tensor, _: tf.Tensor) -> tuple:
            return index + 1, self._run_step(index, self._cursors.next_shards(reader, self._spec))

        self._cursors.move_to(reader)
        start = (tf.zeros([], tf.int64), tf.constant(True))
        done, healthy = tf.while_loop(lambda index, ok: ok & (index < count), body, start, parallel_iterations=1)
        return Tally(done, healthy, done * sum(own for *_, own in shard_bounds(reader.rows, self._devices)), None)

    def over_stream(self, reader: StreamReader, count: tf.Tensor) -> Tally:
        zero, scalar = tf.zeros([], tf.int64), tf.TensorShape([])
        start = Tally(zero, tf.constant(True), zero, tf.zeros([0], tf.int32))
        loop = self._fetching_first if reader.prefetched else self._fetching_last
        tally = loop(reader, count, start, Tally(scalar, scalar, scalar, tf.TensorShape([None])))
        return tally if self._notes_shapes else tally._replace(shapes=None)

    def _fetching_first(self, reader: StreamReader, count: tf.Tensor, start: Tally, shapes: Tally) -> Tally:
        """What one turn of a loop hands to the next passes through the host, so a GPU's batch must not be that."""

        def body(tally: Tally, _: tf.Tensor) -> tuple:
            more, upcoming = self._fetch(reader, tally)
            return tf.cond(more, lambda: self._train(reader, tally, upcoming), lambda: tally), more

        def unfinished(tally: Tally, more: tf.Tensor) -> tf.Tensor:
            return tally.healthy & more & (tally.steps < count)

        invariants = (shapes, tf.TensorShape([]))
        return tf.while_loop(unfinished, body, (start, start.healthy), invariants, parallel_iterations=1)[0]

    def _fetching_last(self, reader: StreamReader, count: tf.Tensor, start: Tally, shapes: Tally) -> Tally:
        """This keeps the step out of a branch, which costs a small model on a CPU a tenth of its time."""

        def body(tally: Tally, _: tf.Tensor, upcoming: Upcoming) -> tuple:
            tally = self._train(reader, tally, upcoming)
            goes_on = tally.healthy & (tally.steps < count)
            return tally, *tf.cond(goes_on, lambda: self._fetch(reader, tally), lambda: (goes_on, upcoming))

        first = (start, *self._fetch(reader, start))
        invariants = (shapes, tf.TensorShape([]), [tf.type_spec_from_value(first[2][0])])
        tally, _, upcoming = tf.while_loop(lambda _, more, __: more, body, first, invariants, parallel_iterations=1)
        return tally._replace(last=upcoming)

    def _fetch(self, reader: StreamReader, tally: Tally) -> tuple[tf.Tensor, Upcoming]:
        """It waits for the step before, so that the time it takes is time that a step spent waiting."""
        stopwatch, devices = self._step.stopwatch, self._devices
        with stopwatch.at_step(tally.steps), stopwatch.timing("input", tally.healthy, devices.names) as until:
            upcoming = reader.fetch(devices)
            # An op of the host's, since a branch is taken wherever its condition was computed.
            return until(tally.healthy & reader.goes_on(upcoming, devices)), upcoming

    def _train(self, reader: StreamReader, tally: Tally, upcoming: Upcoming) -> Tally:
        shards = reader.shards(upcoming, self._devices)
        rows = tf.cast(sum(shard.rows for shard in shards), tf.int64)
        met: Any = tally.shapes
        if self._notes_shapes:
            met = tf.concat([met, *shapes_of(shards, self._devices)], 0)
        return Tally(tally.steps + 1, self._run_step(tally.steps, shards), tally.examples + rows, met)

    def describe(self, sizes: tf.Tensor | None) -> list[str]:
        """A tally's shapes, in words."""
        if sizes is None:
            return []
        ranks = [leaf.shape.rank for leaf in leaves_of(self._spec)]
        described = []
        for row in dict.fromkeys(map(tuple, sizes.numpy().reshape(-1, sum(ranks)).tolist())):
            rest = iter(row)
            shapes = [tuple(next(rest) for _ in range(rank)) for rank in ranks]
            described.append(f"a batch shaped {', '.join(map(str, shapes))}")
        return described
