"""How much memory a device may hold, and how much a plan would have it hold."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import keras
import psutil
import tensorflow as tf

from trainer.compilation.plan import Plan, Savings
from trainer.data.batches import map_present
from trainer.devices import freed_memory, memory
from trainer.engine import footprint
from trainer.engine.footprint import Footprint
from trainer.engine.prepared import Prepared
from trainer.engine.variables import distinct
from trainer.internals import tf_private

MB = 2**20
# Ops run side by side and take scratch memory, and an allocator leaves gaps.
SLACK = 1.2
# What the host needs to compile and run a plan, besides its tensors.
GRAPH_BYTES, GRAPH_BYTES_PER_WEIGHT = 150 * MB, 2.5 * MB
KERNELS_BYTES = 50 * MB  # of loading them, on top of the graph
XLA_BYTES = 450 * MB  # the most that one plan with XLA added, on the benchmark's large models


class Traced(NamedTuple):
    """What one trace of a plan shows."""

    footprint: Footprint
    savings: Savings  # that it really makes


class Budget:
    """Made before the first step, when a device holds the weights, the optimizer's state and the data."""

    def __init__(self, ready: Prepared, limit_mb: int | None) -> None:
        self._ready, self._session, self._devices = ready, ready.session, ready.session.devices
        self.on_host = self._devices.kind == "CPU"
        self._held, available = self._held_and_available()
        self.is_asked_for = limit_mb is not None
        self.limit = min(available, math.inf if limit_mb is None else limit_mb * MB)
        self.rows = -(-ready.feed.batch_rows // self._devices.replicas)
        self._traced: dict[tuple[Plan, int], Traced] = {}

    def _held_and_available(self) -> tuple[float, float]:
        names = self._devices.names
        if self.on_host:
            held, limit = memory.held(), memory.limit()
            # A job's limit that the process has passed already is one that nothing enforces.
            return held, min(limit if limit > held else math.inf, held + psutil.virtual_memory().available)
        if self._devices.kind != "GPU":
            return 0, math.inf
        held = max(tf.config.experimental.get_memory_info(name)["current"] for name in names)
        return held, min(map(tf_private.device_memory, names))

    @property
    def is_tight(self) -> bool:
        """False for most models, which then need no trace to know that every plan fits."""
        weights = _size(self._session.model.trainable_weights)
        most = 2 * self._ready.situation.forward_bytes + 3 * weights
        # No saving helps a step that is smaller than the allowances.
        matters = self.is_asked_for or not self.on_host or most > GRAPH_BYTES
        return bool(self._devices.all_reduce_max(matters and self._needed(most, XLA_BYTES) > self.limit))

    def fits(self, plan: Plan, rows: int | None = None) -> bool:
        return not self._devices.all_reduce_max(self.needed(plan, rows) > self.limit)

    def is_scarce_for(self, plan: Plan) -> bool:
        """Whether the host has no room for the gaps that a heap would leave."""
        return self.on_host and self.needed(plan) + self.trace(plan).footprint.activations > self.limit

    def may_just_fit(self, plan: Plan) -> bool:
        """If the estimate's allowances prove needless. A GPU can always try, since running out kills no process."""
        least = self._held + self.trace(plan).footprint.activations
        return not self._devices.all_reduce_max(self.on_host and least > self.limit)

    def needed(self, plan: Plan, rows: int | None = None) -> float:
        """By the fullest device, with all that it holds already."""
        compiling = KERNELS_BYTES * plan.kernels + XLA_BYTES * plan.jit_compile
        return self._needed(self.trace(plan, rows).footprint.activations, compiling)

    def in_megabytes(self, plan: Plan) -> dict[str, int]:
        """One replica's parts, and `total` for the fullest device, which on a CPU is the whole process."""
        parts = self.trace(plan).footprint.by_name() | {"total": self.needed(plan)}
        return {name: round(size / MB) for name, size in parts.items()}

    def _needed(self, activations: float, compiling: int) -> float:
        if not self.on_host:
            return self._held + SLACK * activations
        graph = GRAPH_BYTES + GRAPH_BYTES_PER_WEIGHT * len(self._session.model.weights)
        return self._held + SLACK * activations * len(self._devices.names) + graph + compiling

    def trace(self, plan: Plan, rows: int | None = None) -> Traced:
        """Of a batch that is shaped like the first, with one replica's rows."""
        key = (plan.as_compiled(), rows or self.rows)
        if key not in self._traced:
            self._traced[key] = self._trace(*key)
            freed_memory.trim()
        return self._traced[key]

    def _trace(self, plan: Plan, rows: int) -> Traced:
        """It counts results that XLA would fuse away, so for XLA it errs on the safe side."""
        session = self._session
        step = session.lone_step(replace(plan, run_eagerly=False), self._ready.feed, steady_shapes=False)
        spec = map_present(lambda leaf: _with_rows(leaf, rows), self._ready.feed.sample)
        with session.replicas.on(0):
            graph = step.graph(spec)
        weights = _size(session.model.weights)
        # Replicas and accumulation pack the gradients into one more vector, and sum those into another.
        copies = 2 * (self._devices.replicas * session.accumulation > 1) * _size(session.model.trainable_weights)
        optimizer = _size(session.state.groups()["optimizer"])
        return Traced(Footprint(weights, optimizer, footprint.peak(graph) + copies), step.compiler.savings_that_ran())


def _size(variables: Iterable[keras.Variable]) -> int:
    return sum(footprint.size_of(variable.value) for variable in distinct(list(variables)))


def _with_rows(leaf: tf.Tensor, rows: int) -> tf.TypeSpec:
    is_dense = isinstance(leaf, tf.Tensor) and leaf.shape.rank
    return tf.TensorSpec([rows, *leaf.shape[1:]], leaf.dtype) if is_dense else tf.type_spec_from_value(leaf)
