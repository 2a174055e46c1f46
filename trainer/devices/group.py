"""The replicas of a run, and how they sum tensors and agree on Python values."""

import functools
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.aliases import Json, Nest

# Of the collective among the workers' hosts. TensorFlow counts its own keys up from small numbers.
HOST_COLLECTIVE_KEY = 2**30


def on_host() -> AbstractContextManager:
    """Where there is a GPU, an eager op runs on it unless told otherwise, and takes its inputs along."""
    return tf.device("CPU:0")


def short_name(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type}:{spec.device_index}"


@dataclass(eq=False)
class Devices:
    """This process's replicas, and their place among all workers'. Every worker must make the same calls in turn."""

    names: list[str]
    strategy: tf.distribute.Strategy = None
    worker: int = 0
    workers: int = 1
    options: Any = None  # for collectives
    sums_by_collectives: bool = False  # NCCL or a ring, and not plain copies between devices
    notes: list[str] = field(default_factory=list)  # what the user should know of this choice
    # How many collectives were begun and ended, which a watchdog reads while the main thread is inside TensorFlow.
    collectives: tf.Variable | None = None

    @property
    def kind(self) -> str:
        return tf.DeviceSpec.from_string(self.names[0]).device_type

    @property
    def replicas(self) -> int:
        return len(self.names) * self.workers

    @property
    def first_replica(self) -> int:
        return len(self.names) * self.worker

    @property
    def is_chief(self) -> bool:
        return self.worker == 0

    @property
    def labels(self) -> list[str]:
        """Every replica's device, as people write it."""
        short = list(map(short_name, self.names))
        return short if self.workers == 1 else [f"worker{n}/{name}" for n in range(self.workers) for name in short]

    def on_first(self) -> AbstractContextManager:
        """For what has no replica of its own, and would otherwise land on GPU:0. A TPU takes compiled steps only."""
        return nullcontext() if self.kind == "TPU" else tf.device(self.names[0])

    def worker_bounds(self, rows: int) -> tuple[int, int]:
        """Which of a batch's rows are this worker's. No worker has more of a smaller batch."""
        each, rest = divmod(rows, self.workers)
        start, end = (worker * each + min(worker, rest) for worker in (self.worker, self.worker + 1))
        return start, end

    def watched(self, collective: Callable[[], Nest], inputs: Nest = ()) -> Nest:
        """Runs something that waits for other replicas, and counts it as begun once its `inputs` are ready."""
        if self.collectives is None:
            return collective()

        def count(change: list[int], after: Nest) -> None:
            ready = [leaf for leaf in tf.nest.flatten(after, expand_composites=True) if tf.is_symbolic_tensor(leaf)]
            with on_host(), tf.control_dependencies(ready):
                self.collectives.assign_add(change, read_value=False)  # type: ignore[union-attr]

        count([1, 0], inputs)
        results = collective()
        count([0, 1], results)
        return results

    def all_reduce(self, per_replica: list[Nest]) -> list[Nest]:
        """The sum over all replicas, for each local one. A value may be a nest, and slices are summed by joining."""
        if self.strategy is None:
            return per_replica

        def own(context: tf.distribute.experimental.ValueContext) -> Nest:
            replica = context.replica_id_in_sync_group % len(self.names)
            with tf.device(self.names[replica]):
                if self.kind == "TPU":
                    # It sums slices as a dense tensor, whose shape it must know when it compiles the sum.
                    return tf.nest.map_structure(tf.convert_to_tensor, per_replica[replica])
                return tf.nest.map_structure(tf.identity, per_replica[replica], expand_composites=True)

        def summed(value: Nest) -> Nest:
            return tf.distribute.get_replica_context().all_reduce("SUM", value, self.options)

        def run() -> list[Nest]:
            values = self.strategy.experimental_distribute_values_from_function(own)
            return list(self.strategy.experimental_local_results(self.strategy.run(summed, args=(values,))))

        return self.watched(run, per_replica)

    def _host_sum(self, values: tf.Tensor) -> tf.Tensor:
        """Among the hosts alone, so that it does not wait for a GPU's queue."""
        with on_host():
            total = functools.partial(
                tf.raw_ops.CollectiveReduceV2,
                input=values,
                group_size=self.workers,
                group_key=HOST_COLLECTIVE_KEY,
                instance_key=HOST_COLLECTIVE_KEY + tf.size(values),  # an instance is tied to one shape
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint="ring",
            )
            return self.watched(total, values)

    def any_worker(self, count: tf.Tensor) -> tf.Tensor:
        """Inside a graph: whether any worker's count is above 0."""
        with on_host():
            return self._host_sum(tf.cast([count], tf.float64))[0] > 0

    @functools.cached_property
    def _all_reduce_sum(self) -> Callable:
        signature = [tf.TensorSpec([None], tf.float64)]
        return tf.function(self._host_sum, input_signature=signature, autograph=False)

    def all_reduce_sum(self, values: Sequence[float] | np.ndarray) -> list[float]:
        if self.workers == 1:
            return list(values)
        with on_host():
            return self._all_reduce_sum(np.asarray(values, np.float64)).numpy().tolist()

    def all_reduce_max(self, value: float) -> float:
        """Over the workers. Like the methods around it, it blocks until all have called it."""
        return value if self.workers == 1 else max(self.all_reduce_sum(np.eye(self.workers)[self.worker] * value))

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def all_gather(self, value: Json) -> list[Json]:
        """Every worker's `value`, which must be one that JSON keeps."""
        if self.workers == 1:
            return [value]
        text = json.dumps(value).encode()
        codes = np.full((self.workers, int(self.all_reduce_max(len(text)))), 0.0)
        codes[self.worker] = list(text.ljust(codes.shape[1]))
        texts = np.reshape(self.all_reduce_sum(codes.ravel()), codes.shape).astype(np.uint8)
        return [json.loads(one.tobytes()) for one in texts]

    def from_chief(self, value: Json) -> Json:
        return self.all_gather(value if self.is_chief else None)[0]

    def agree(self, value: Json) -> bool:
        first, *others = self.all_gather(value)
        return all(other == first for other in others)


HOST = Devices(["CPU:0"])  # one process, on its CPU
