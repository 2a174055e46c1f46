"""The replicas of a run, and how they sum tensors and agree on Python values."""

import functools
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf


@dataclass(eq=False)
class Devices:
    names: list[str]  # of this process's replicas
    strategy: Any = None
    worker: int = 0
    workers: int = 1
    options: Any = None  # for collectives
    notes: list[str] = field(default_factory=list)  # what the user should know of this choice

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
        short = [f"{self.kind}:{tf.DeviceSpec.from_string(name).device_index}" for name in self.names]
        return short if self.workers == 1 else [f"worker{n}/{name}" for n in range(self.workers) for name in short]

    def all_reduce(self, per_replica: list[Any]) -> list[Any]:
        """The sum over all replicas, for each local one. A value may be a nest, and slices are summed by joining."""
        if self.strategy is None:
            return per_replica

        def own(context: Any) -> Any:
            replica = context.replica_id_in_sync_group % len(self.names)
            with tf.device(self.names[replica]):
                return tf.nest.map_structure(tf.identity, per_replica[replica], expand_composites=True)

        def summed(value: Any) -> Any:
            return tf.distribute.get_replica_context().all_reduce("SUM", value, self.options)

        values = self.strategy.experimental_distribute_values_from_function(own)
        return list(self.strategy.experimental_local_results(self.strategy.run(summed, args=(values,))))

    @functools.cached_property
    def _sum_over_workers(self) -> Any:
        def total(values: tf.Tensor) -> tf.Tensor:
            return self.all_reduce([values] + [tf.zeros_like(values)] * (len(self.names) - 1))[0]

        return tf.function(total, input_signature=[tf.TensorSpec([None], tf.float64)], autograph=False)

    def sum_over_workers(self, values: Any) -> list[float]:
        """Every worker must call this, and the methods built on it, in the same order."""
        return self._sum_over_workers(np.asarray(values, np.float64)).numpy().tolist()

    def most(self, value: float) -> float:
        return value if self.workers == 1 else max(self.sum_over_workers(np.eye(self.workers)[self.worker] * value))

    def from_chief(self, value: Any) -> Any:
        """The chief's `value`, which must be one that JSON keeps."""
        if self.workers == 1:
            return value
        text = json.dumps(value).encode() if self.is_chief else b""
        codes = np.zeros(int(self.most(len(text))))
        codes[: len(text)] = list(text)
        return json.loads(bytes(map(int, self.sum_over_workers(codes))))
