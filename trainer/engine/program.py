"""A step inside a counted loop, compiled by a plan. One call runs a block of steps."""

import time
from collections.abc import Container
from dataclasses import dataclass, field, replace

import tensorflow as tf

from trainer.aliases import Batch
from trainer.compilation import rewrites
from trainer.compilation.compiler import Compiler, Entry
from trainer.compilation.plan import Plan, Reach, Savings
from trainer.compilation.rewrites.base import has_steady_shapes
from trainer.devices import freed_memory
from trainer.engine.inner_loops import InnerLoops, Tally
from trainer.engine.own_step import OwnStep
from trainer.engine.progress import Logs
from trainer.engine.replicas import OneReplica
from trainer.engine.returned import plain
from trainer.engine.step import Step
from trainer.feeds import Feed
from trainer.feeds.arrays import ArrayReader
from trainer.feeds.stream import StreamReader, without_optionals
from trainer.kernels import bridge
from trainer.models.hooks import has_own

Reader = ArrayReader | StreamReader
# Static shapes run faster. But an array that grows between calls ends on a short batch of another size each time.
STATIC_BATCH_SIZES = 2


@dataclass
class Block:
    """What one call of a program did."""

    steps: int
    examples: int
    seconds: float
    healthy: bool
    compiled: list[str] = field(default_factory=list)  # why this call traced or compiled, if it did
    laps: dict[str, float] = field(default_factory=dict)  # seconds within the steps, by name
    kernel_seconds: float = 0.0  # of its seconds, those in which one of our kernels ran
    profiled: bool = False
    last_batch: Batch | None = None  # of a stream that diverged, where the loop still had it

    @property
    def step_ms(self) -> float:
        return self.seconds / self.steps * 1e3

    @property
    def is_steady(self) -> bool:
        return not (self.compiled or self.profiled)

    def diverged(self, idle_steps: int) -> Block:
        """Without the steps that ran after it diverged."""
        share = 1 - idle_steps / self.steps
        steps, examples = self.steps - idle_steps, round(self.examples * share)
        return replace(self, steps=steps, examples=examples, seconds=self.seconds * share, healthy=False)


def make_step(compiler: Compiler, replicas: OneReplica, training: bool, accumulation: int, feed: Feed) -> Step:
    if has_own(compiler.model, "train_step" if training else "test_step"):
        return OwnStep(compiler, replicas, training, feed)
    return Step(compiler, replicas, training, accumulation, feed)


class Program:
    """The compiled functions of one plan, for training or for evaluation, on batches of one structure."""

    def __init__(
        self,
        replicas: OneReplica,
        plan: Plan,
        feed: Feed,
        training: bool,
        accumulation: int = 1,
        unfit: Container[rewrites.Key] = (),
    ) -> None:
        model = replicas.state.model
        self.plan, self.replicas, self.devices = plan, replicas, replicas.devices
        self.compiler = Compiler(model, plan, self.devices, has_steady_shapes(feed.spec), unfit)
        self.step = make_step(self.compiler, replicas, training, accumulation, feed)
        self._loops = InnerLoops(self.step, self.compiler, feed.spec)
        self.over_arrays = self.compiler.entry(self._loops.over_arrays, Reach.BLOCK)
        self.over_stream = self.compiler.entry(self._loops.over_stream)
        self.flush = self.compiler.entry(self.step.flush)
        self._results = self.compiler.entry(model.get_metrics_result)
        self._shapes_seen: set[str] = set()
        self._traced_rows: set[int | None] = set()
        self._savings = {0: plan.savings}  # by the number of traces, since reports ask after every block

    @property
    def traces(self) -> int:
        return self.over_arrays.traces + self.over_stream.traces

    @property
    def rewrites_that_ran(self) -> tuple[str, ...]:
        return tuple(name for name in self.plan.rewrites if not self.traces or self.compiler.rewritten[name])

    @property
    def savings_that_ran(self) -> Savings:
        if self.traces not in self._savings:
            self._savings[self.traces] = self.compiler.savings_that_ran()
        return self._savings[self.traces]

    def entry_for(self, reader: Reader) -> Entry:
        return self.over_arrays if isinstance(reader, ArrayReader) else self.over_stream

    def is_warm(self, reader: Reader) -> bool:
        return self._shape_of(reader) in self._shapes_seen

    @property
    def shapes_seen(self) -> int:
        return len(self._shapes_seen)

    def _shape_of(self, reader: Reader) -> str:
        if not isinstance(reader, ArrayReader):
            return "the first batch"
        if self.plan.loop_in_xla:
            return f"batches of {reader.rows} from {len(reader.orders[0])} rows"
        # XLA compiles for each size, also from one trace.
        return f"batches of {reader.rows if self.plan.jit_compile else self._static_rows(reader) or 'any size'}"

    def _static_rows(self, reader: ArrayReader) -> int | None:
        has_room = reader.rows in self._traced_rows or len(self._traced_rows) < STATIC_BATCH_SIZES
        return reader.rows if has_room or self.plan.loop_in_xla or not reader.is_at_last_batch() else None

    def trace(self, reader: Reader) -> Reader:
        """Returns the reader as the traced function takes it. One trace serves arrays of every length."""
        if self.plan.run_eagerly:
            return reader
        if not isinstance(reader, ArrayReader):
            if not self.over_stream.traces:
                self.over_stream.trace(reader, tf.TensorSpec([], tf.int64))
            return reader
        rows = self._static_rows(reader)
        reader = reader if rows else reader.with_rows_as_tensor()
        if rows not in self._traced_rows:
            self.over_arrays.trace(reader.spec_for_any_length(), tf.TensorSpec([], tf.int64))
            self._traced_rows.add(rows)
        return reader

    def _call(self, reader: Reader, count: int) -> Tally:
        if self.step.training:
            freed_memory.keep(self.plan.kernels)
        with self._loops.device():
            return self.entry_for(reader)(self.trace(reader), tf.constant(count, tf.int64))

    def run(self, reader: Reader, count: int) -> Block:
        stopwatch, start, shape = self.step.stopwatch, time.perf_counter(), self._shape_of(reader)
        stopwatch.before_block(count)
        busy, tally = bridge.busy_seconds(), self._call(reader, count)
        block = Block(int(tally.steps), int(tally.examples), 0.0, bool(tally.healthy))
        block.kernel_seconds = bridge.busy_seconds() - busy
        idle = None if self._loops.leave_at_once and block.healthy else self.step.steps_past_divergence()
        self.step.checks.raise_if_failed(self.step.training)
        block.seconds = time.perf_counter() - start
        met = [shape, *self._loops.describe(tally.shapes)]
        block.compiled = [shape for shape in dict.fromkeys(met) if shape not in self._shapes_seen]
        self._shapes_seen.update(met)
        block.laps = stopwatch.take(block.steps, block.is_steady)
        if self.step.training and self.devices.workers > 1:
            self._add_other_workers(block)
        if idle is None:
            return block
        if tally.last and tally.last[0].has_value():
            block.last_batch = without_optionals(tally.last[0].get_value())
        return block.diverged(idle)

    def rehearse(self, reader: Reader) -> None:
        """Compiles, by running the steps of one update with our update switched off. The caller puts back the rest."""
        shape, step = self._shape_of(reader), self.step
        for copy in self.replicas.copies(step.state.skipped_in_a_row):
            copy.assign(step.update.max_skips)
        step.accumulation.start_at(0)
        for _ in range(step.accumulation.steps):
            self._shapes_seen.update(self._loops.describe(self._call(reader, 1).shapes))
        self._shapes_seen.add(shape)
        step.stopwatch.take(0, steady=False)

    def _add_other_workers(self, block: Block) -> None:
        names = [f"compute/{replica}" for replica in range(self.replicas.count)]
        examples, *seconds = self.devices.all_reduce_sum([block.examples, *(block.laps.get(n, 0.0) for n in names)])
        block.examples = int(examples)
        block.laps |= {name: total for name, total in zip(names, seconds, strict=True) if total}

    def logs(self, of_last_batch: bool = False) -> Logs:
        """The metrics so far, under Keras's names.

        As in Keras, a model's own method is taken at its word after a batch, and after an epoch too unless it returns
        the very names of its metrics.
        """
        self.replicas.pull_metrics()
        results, returned = {key: plain(value) for key, value in self._results().items()}, self.step.returned
        own = returned.read(self.replicas.read)
        names = set(own) if returned.names is None else returned.names
        if not names or (names == results.keys() and not of_last_batch):
            return results
        unread = returned.names is None and not isinstance(self.step, OwnStep)  # restored from a checkpoint
        return {key: value for key, value in results.items() if key in names or unread} | own
