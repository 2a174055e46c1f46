"""A step inside a counted loop, compiled by a plan. One call runs a block of steps."""

import time
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from trainer.compilation.compiler import Compiler
from trainer.compilation.plan import Plan
from trainer.compilation.rewrites import Setting
from trainer.engine import stream
from trainer.engine.batches import rows_of
from trainer.engine.feed import ArrayReader, Feed, gather
from trainer.engine.own_step import OwnStep
from trainer.engine.replicas import OneReplica
from trainer.engine.step import Step
from trainer.models.hooks import has_own


@dataclass
class Block:
    steps: int
    examples: int
    seconds: float
    healthy: bool
    compiled: list[str] = field(default_factory=list)  # why this call traced or compiled, if it did
    laps: dict[str, float] = field(default_factory=dict)  # seconds within the steps, by name
    profiled: bool = False

    @property
    def step_ms(self) -> float:
        return self.seconds / self.steps * 1e3

    @property
    def is_steady(self) -> bool:
        return not (self.compiled or self.profiled)


def make_step(compiler: Compiler, replicas: OneReplica, training: bool, accumulation: int, batch_rows: int) -> Step:
    if has_own(compiler.model, "train_step" if training else "test_step"):
        return OwnStep(compiler, replicas, training, batch_rows)
    return Step(compiler, replicas, training, accumulation, batch_rows)


class Program:
    def __init__(self, replicas: OneReplica, plan: Plan, feed: Feed, training: bool, accumulation: int = 1) -> None:
        model = replicas.state.model
        self.plan, self.replicas, self._spec = plan, replicas, feed.spec
        self.compiler = Compiler(model, plan, Setting.of(plan, replicas.devices.kind, feed.spec))
        self.step = make_step(self.compiler, replicas, training, accumulation, feed.batch_rows)
        self.over_arrays = self.compiler.entry(self._over_arrays, "block")
        self.over_stream = self.compiler.entry(self._over_stream)
        self.flush = self.compiler.entry(self.step.flush)
        self._results = self.compiler.entry(model.get_metrics_result)
        self._shapes_seen: set[Any] = set()
        self.compile_seconds = 0.0  # in rehearsals, which the loop does not see

    @property
    def traces(self) -> int:
        return self.over_arrays.traces + self.over_stream.traces

    def entry_for(self, reader: Any) -> Any:
        return self.over_arrays if isinstance(reader, ArrayReader) else self.over_stream

    def is_warm(self, reader: Any) -> bool:
        return self._shape_of(reader) in self._shapes_seen

    @staticmethod
    def _shape_of(reader: Any) -> str:
        if isinstance(reader, ArrayReader):
            return f"batches of {reader.rows} from {len(reader.orders[0])} rows"
        return "the first batch"

    def run(self, reader: Any, count: int) -> Block:
        start = time.perf_counter()
        done, healthy, examples, shapes = self.entry_for(reader)(reader, tf.constant(count, tf.int64))
        # Reading a result is the device sync that ends the timing.
        block = Block(int(done), int(examples), 0.0, bool(healthy))
        block.seconds = time.perf_counter() - start
        met = [self._shape_of(reader), *self._describe(shapes)]
        block.compiled = [shape for shape in dict.fromkeys(met) if shape not in self._shapes_seen]
        self._shapes_seen.update(met)
        block.laps = self.step.stopwatch.take()
        if self.step.training and self.replicas.devices.workers > 1:
            block.laps |= self._every_replicas_compute(block.laps)
        return block

    def _every_replicas_compute(self, laps: dict[str, float]) -> dict[str, float]:
        names = [f"compute/{replica}" for replica in range(self.replicas.count)]
        seconds = self.replicas.devices.sum_over_workers([laps.get(name, 0.0) for name in names])
        return {name: total for name, total in zip(names, seconds, strict=True) if total}

    def _over_arrays(self, reader: ArrayReader, count: tf.Tensor) -> tuple:
        def body(index: tf.Tensor, _: tf.Tensor) -> tuple:
            return index + 1, self.step(gather(reader, index, self._spec, self.replicas.devices))

        start = (tf.zeros([], tf.int64), tf.constant(True))
        done, healthy = tf.while_loop(lambda index, ok: ok & (index < count), body, start, parallel_iterations=1)
        return done, healthy, done * reader.rows, None

    def _over_stream(self, iterator: Any, count: tf.Tensor) -> tuple:
        # XLA compiles anew for each shape, without a word, so the loop notes the shapes that it met.
        noting = self.plan.model_in_xla and not all(spec.shape.is_fully_defined() for spec in self._leaves())
        empty = tf.experimental.Optional.empty(iterator.element_spec)

        def fetch(after: tf.Tensor) -> Any:
            with self.step.stopwatch.timing("input", after) as until, tf.name_scope("input"):
                return until(iterator.get_next_as_optional())

        def body(index: tf.Tensor, _: tf.Tensor, examples: tf.Tensor, shapes: tf.Tensor, upcoming: Any) -> tuple:
            batch = stream.without_optionals(upcoming.get_value())
            healthy = self.step(stream.split(batch, self.replicas.devices))
            if noting:
                sizes = tf.concat([tf.shape(leaf) for leaf in tf.nest.flatten(batch) if leaf is not None], 0)
                shapes = tf.concat([shapes, sizes], 0)
            # Fetching waits for the step, so that the time it takes is time that the step spent waiting.
            with tf.control_dependencies([healthy]):
                upcoming = tf.cond(tf.identity(index + 1 < count), lambda: fetch(index), lambda: empty)
            return index + 1, healthy, examples + tf.cast(rows_of(batch), tf.int64), shapes, upcoming

        zero = tf.zeros([], tf.int64)
        scalar = tf.TensorShape([])
        *results, _ = tf.while_loop(
            lambda _, healthy, _examples, _shapes, upcoming: healthy & upcoming.has_value(),
            body,
            (zero, tf.constant(True), zero, tf.zeros([0], tf.int32), fetch(count)),
            shape_invariants=(scalar, scalar, scalar, tf.TensorShape([None]), tf.type_spec_from_value(empty)),
            parallel_iterations=1,
        )
        return (*results[:3], results[3] if noting else None)

    def _leaves(self) -> list[Any]:
        return [spec for spec in tf.nest.flatten(self._spec) if spec is not None]

    def _describe(self, sizes: tf.Tensor | None) -> list[str]:
        if sizes is None:
            return []
        ranks = [spec.shape.rank for spec in self._leaves()]
        described = []
        for row in dict.fromkeys(map(tuple, sizes.numpy().reshape(-1, sum(ranks)).tolist())):
            rest = iter(row)
            shapes = [tuple(next(rest) for _ in range(rank)) for rank in ranks]
            described.append(f"a batch shaped {', '.join(map(str, shapes))}")
        return described

    def logs(self) -> dict[str, Any]:
        """The metrics so far, under Keras's names."""
        self.replicas.pull_metrics()
        results = self._results()
        returned = {key: self.replicas.read(variable) for key, variable in self.step.returned.items()}
        if not isinstance(self.step, OwnStep):
            results |= returned
        elif returned.keys() != results.keys():
            # As in Keras: a step that returns other names than its metrics' is taken at its word.
            results = returned
        return {key: _plain(value) for key, value in results.items()}


def _plain(value: Any) -> Any:
    array = value.numpy() if hasattr(value, "numpy") else value
    return array if getattr(array, "size", 1) > 1 else float(array.item() if hasattr(array, "item") else array)
