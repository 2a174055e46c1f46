"""A step inside a counted loop, compiled by a plan. One call runs a block of steps."""

import time
from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.compiler import Compiler, Entry
from trainer.compilation.plan import Plan, Reach
from trainer.compilation.rewrites import Target
from trainer.compilation.rewrites.base import has_steady_shapes
from trainer.engine.inner_loops import InnerLoops
from trainer.engine.own_step import OwnStep
from trainer.engine.progress import Logs
from trainer.engine.replicas import OneReplica
from trainer.engine.step import Step
from trainer.feeds import Feed
from trainer.feeds.arrays import ArrayReader
from trainer.feeds.stream import StreamReader
from trainer.models.hooks import has_own

Reader = ArrayReader | StreamReader


@dataclass
class Block:
    """What one call of a program did."""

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
        self.plan, self.replicas, self.devices = plan, replicas, replicas.devices
        self.compiler = Compiler(
            model, plan, Target.of(plan, self.devices.kind, has_steady_shapes(feed.spec)), self.devices
        )
        self.step = make_step(self.compiler, replicas, training, accumulation, feed)
        self._loops = InnerLoops(self.step, plan, feed.spec)
        self.over_arrays = self.compiler.entry(self._loops.over_arrays, Reach.BLOCK)
        self.over_stream = self.compiler.entry(self._loops.over_stream)
        self.flush = self.compiler.entry(self.step.flush)
        self._results = self.compiler.entry(model.get_metrics_result)
        self._shapes_seen: set[str] = set()
        self.compile_seconds = 0.0  # in rehearsals, which the loop does not see

    @property
    def traces(self) -> int:
        return self.over_arrays.traces + self.over_stream.traces

    @property
    def rewrites_that_ran(self) -> tuple[str, ...]:
        return tuple(name for name in self.plan.rewrites if not self.traces or self.compiler.rewritten[name])

    def entry_for(self, reader: Reader) -> Entry:
        return self.over_arrays if isinstance(reader, ArrayReader) else self.over_stream

    def is_warm(self, reader: Reader) -> bool:
        return self._shape_of(reader) in self._shapes_seen

    @staticmethod
    def _shape_of(reader: Reader) -> str:
        if isinstance(reader, ArrayReader):
            return f"batches of {reader.rows} from {len(reader.orders[0])} rows"
        return "the first batch"

    def run(self, reader: Reader, count: int) -> Block:
        stopwatch, start = self.step.stopwatch, time.perf_counter()
        stopwatch.before_block(count)
        with self._loops.device():
            tally = self.entry_for(reader)(reader, tf.constant(count, tf.int64))
        block = Block(int(tally.steps), int(tally.examples), 0.0, bool(tally.healthy))
        idle = None if self._loops.leave_at_once and block.healthy else self.step.steps_past_divergence()
        block.seconds = time.perf_counter() - start
        met = [self._shape_of(reader), *self._loops.describe(tally.shapes)]
        block.compiled = [shape for shape in dict.fromkeys(met) if shape not in self._shapes_seen]
        self._shapes_seen.update(met)
        block.laps = stopwatch.take(block.steps, block.is_steady)
        if self.step.training and self.devices.workers > 1:
            self._add_other_workers(block)
        return block if idle is None else block.diverged(idle)

    def _add_other_workers(self, block: Block) -> None:
        names = [f"compute/{replica}" for replica in range(self.replicas.count)]
        examples, *seconds = self.devices.all_reduce_sum([block.examples, *(block.laps.get(n, 0.0) for n in names)])
        block.examples = int(examples)
        block.laps |= {name: total for name, total in zip(names, seconds, strict=True) if total}

    def logs(self) -> Logs:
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


def _plain(value: Nest) -> float | np.ndarray:
    array = value.numpy() if hasattr(value, "numpy") else value
    return array if getattr(array, "size", 1) > 1 else float(array.item() if hasattr(array, "item") else array)
