"""A step inside a counted loop, compiled by a plan. One call runs a block of steps."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from trainer.compilation.compiler import Compiler
from trainer.compilation.plan import Plan
from trainer.compilation.rewrites import Setting
from trainer.data.batches import leaves_of
from trainer.devices import on_host
from trainer.engine.own_step import OwnStep
from trainer.engine.replicas import OneReplica
from trainer.engine.step import Step
from trainer.feeds import Feed
from trainer.feeds.arrays import ArrayReader
from trainer.feeds.shards import Shard, shapes_of, shard_bounds
from trainer.feeds.stream import StreamReader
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

    def diverged(self, idle_steps: int) -> "Block":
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

    def __init__(self, replicas: OneReplica, plan: Plan, feed: Feed, training: bool, accumulation: int = 1) -> None:
        model = replicas.state.model
        self.plan, self.replicas, self.devices, self._spec = plan, replicas, replicas.devices, feed.spec
        # The host runs the loop. To leave it when training diverges, it would have to wait for an accelerator at every
        # step, so there the block runs to its end with updates off. XLA's own loop waits either way.
        self._leaves_at_once = self.devices.kind == "CPU" or plan.xla_reach == "block"
        self._where_the_loop_runs = self.devices.on_first if plan.xla_reach == "block" else on_host
        self.compiler = Compiler(model, plan, Setting.of(plan, self.devices.kind, feed.spec), self.devices)
        self.step = make_step(self.compiler, replicas, training, accumulation, feed)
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

    def run(self, reader: ArrayReader | StreamReader, count: int) -> Block:
        stopwatch, start = self.step.stopwatch, time.perf_counter()
        stopwatch.before_block(count)
        with self._where_the_loop_runs():
            done, healthy, examples, shapes = self.entry_for(reader)(reader, tf.constant(count, tf.int64))
        block = Block(int(done), int(examples), 0.0, bool(healthy))
        idle = None if self._leaves_at_once and block.healthy else self.step.steps_past_divergence()
        block.seconds = time.perf_counter() - start
        met = [self._shape_of(reader), *self._describe(shapes)]
        block.compiled = [shape for shape in dict.fromkeys(met) if shape not in self._shapes_seen]
        self._shapes_seen.update(met)
        block.laps = stopwatch.take(block.steps, block.is_steady)
        if self.step.training and self.devices.workers > 1:
            self._add_other_workers(block)
        return block if idle is None else block.diverged(idle)

    def _add_other_workers(self, block: Block) -> None:
        names = [f"compute/{replica}" for replica in range(self.replicas.count)]
        examples, *seconds = self.devices.sum_over_workers([block.examples, *(block.laps.get(n, 0.0) for n in names)])
        block.examples = int(examples)
        block.laps |= {name: total for name, total in zip(names, seconds, strict=True) if total}

    def _step(self, index: tf.Tensor, shards: list[Shard]) -> tf.Tensor:
        """Returns whether the loop should go on."""
        with self.step.stopwatch.at_step(index), self.devices.on_first():
            healthy = self.step(shards)
        if self._leaves_at_once:
            return healthy
        # The host goes on once the step is launched, without its result.
        with on_host(), tf.control_dependencies([healthy]):
            return tf.identity(tf.constant(True))

    def _over_arrays(self, reader: ArrayReader, count: tf.Tensor) -> tuple:
        def body(index: tf.Tensor, _: tf.Tensor) -> tuple:
            return index + 1, self._step(index, reader.next_shards(self._spec, self.devices))

        reader.rewind(self.devices)
        start = (tf.zeros([], tf.int64), tf.constant(True))
        done, healthy = tf.while_loop(lambda index, ok: ok & (index < count), body, start, parallel_iterations=1)
        return done, healthy, done * sum(own for *_, own in shard_bounds(reader.rows, self.devices)), None

    def _over_stream(self, reader: StreamReader, count: tf.Tensor) -> tuple:
        # XLA compiles anew for each shape, without a word, so the loop notes the shapes that it met.
        noting = self.plan.model_in_xla and not all(spec.shape.is_fully_defined() for spec in leaves_of(self._spec))
        stopwatch, devices = self.step.stopwatch, self.devices

        # A batch is used in the turn that fetches it. What one turn hands to the next passes through the host.
        def body(index: tf.Tensor, healthy: tf.Tensor, examples: tf.Tensor, shapes: tf.Tensor, _: tf.Tensor) -> tuple:
            def train() -> tuple:
                shards = reader.shards(upcoming, devices)
                rows = tf.cast(sum(shard.rows for shard in shards), tf.int64)
                met = tf.concat([shapes, *shapes_of(shards, devices)], 0) if noting else shapes
                return index + 1, self._step(index, shards), examples + rows, met

            with stopwatch.at_step(index), stopwatch.timing("input", healthy, devices.names) as until:
                upcoming = reader.fetch(devices)
                # An op of the host's, since a branch is taken wherever its condition was computed.
                more = until(healthy & reader.goes_on(upcoming, devices))
            return *tf.cond(more, train, lambda: (index, healthy, examples, shapes)), more

        zero, yes, scalar = tf.zeros([], tf.int64), tf.constant(True), tf.TensorShape([])
        done, healthy, examples, shapes, _ = tf.while_loop(
            lambda index, healthy, _examples, _shapes, more: healthy & more & (index < count),
            body,
            (zero, yes, zero, tf.zeros([0], tf.int32), yes),
            shape_invariants=(scalar, scalar, scalar, tf.TensorShape([None]), scalar),
            parallel_iterations=1,
        )
        return done, healthy, examples, shapes if noting else None

    def _describe(self, sizes: tf.Tensor | None) -> list[str]:
        if sizes is None:
            return []
        ranks = [spec.shape.rank for spec in leaves_of(self._spec)]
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
