"""The one step: forward and backward on each replica, accumulate, all-reduce, update.

Evaluation is the same step without the backward pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer import private
from trainer.compilation.compiler import Compiler
from trainer.engine.batches import Shard, rows_of
from trainer.engine.packing import Packer
from trainer.engine.replicas import OneReplica
from trainer.engine.shares import LossSplitter, Share
from trainer.engine.state import State
from trainer.engine.stopwatch import Stopwatch
from trainer.engine.update import Update


class Part(NamedTuple):
    """What a shard adds to the update. Every leaf is summed over replicas and micro-batches."""

    rows: tf.Tensor
    losses: list[Share]
    output_losses: list[Share]
    gradients: list[Share]
    statistics_change: list[tf.Tensor]


def synchronised_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in private.layers_of(model) if getattr(layer, "synchronized", False) and layer.trainable]


class Step:
    def __init__(
        self, compiler: Compiler, replicas: OneReplica, training: bool, accumulation: int, batch_rows: int
    ) -> None:
        self.state: State = replicas.state
        self.model, self.replicas, self.training = self.state.model, replicas, training
        self.accumulation = accumulation
        self.update = Update(self.state, float16=compiler.plan.precision == "mixed_float16")
        self.stopwatch = Stopwatch(enabled=training and compiler.plan.xla_reach != "block")
        self.in_parts = replicas.count > 1 or accumulation > 1
        self.in_lockstep = training and replicas.count > 1 and bool(synchronised_layers(self.model))
        self._usual_rows = batch_rows / replicas.count
        self._dense = compiler.plan.jit_compile
        self.graph: tf.Graph | None = None  # the first one traced, to look at
        self._packer = Packer()
        self._sums: dict[int, tf.Variable] = {}
        with tf.device("CPU:0"):
            self._pending = tf.Variable(0, dtype=tf.int64, trainable=False)

        # An XLA program reads one replica's variables, so each replica has its own.
        def per_replica(function: Callable, *reaches: str) -> list[Callable]:
            return [compiler.region(function, *reaches) for _ in replicas.local]

        self._run_whole = per_replica(self._whole, "step")
        self._run_update = compiler.region(self.update.__call__, "update")
        self._run_part = per_replica(self._part, "step")
        self._run_finish = per_replica(self._finish, "step", "update")

    def __call__(self, shards: list[Shard]) -> tf.Tensor:
        """Returns whether training can go on."""
        if not self.in_parts:
            return self.replicas.each(lambda replica, shard: self._run_whole[replica](shard.batch), shards)[0]
        each = self.replicas.each_in_lockstep if self.in_lockstep else self.replicas.each
        parts = each(self._timed_part, shards)
        if self.accumulation == 1:
            return self._reduce_and_finish(parts)
        self.replicas.each(lambda replica, part: self._sum_of(replica).assign_add(part), parts)
        return tf.cond(self._pending.assign_add(1) >= self.accumulation, self.flush, lambda: tf.constant(True))

    def flush(self) -> tf.Tensor:
        """Update with what is accumulated. The loop also calls it when an epoch ends between two updates."""
        sums = self.replicas.each(lambda replica: self._sum_of(replica).read_value())
        self.discard_accumulated()
        return self._reduce_and_finish(sums)

    def discard_accumulated(self) -> None:
        self._pending.assign(0)
        for total in self._sums.values():
            total.assign(tf.zeros(total.shape, total.dtype))

    def _sum_of(self, replica: int) -> tf.Variable:
        if replica not in self._sums:
            with tf.init_scope(), tf.device(self.replicas.devices.names[replica]):
                zeros = tf.zeros(self._packer.spec.shape, self._packer.spec.dtype)
                self._sums[replica] = tf.Variable(zeros, trainable=False)
        return self._sums[replica]

    def forward_and_backward(self, batch: Any) -> Part:
        model, state = self.model, self.state
        self._keep_graph()
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        rows = rows_of(x)
        before = [tf.identity(statistic) for statistic in state.statistics] if self.in_parts else []
        with tf.GradientTape(persistent=self.in_parts, watch_accessed_variables=self.training) as tape:
            y_pred = private.call_model(model, x, self.training)
            splitter = LossSplitter(model, tape, rows, self._usual_rows, whole=not self.in_parts)
            with splitter.watching():
                loss = private.compute_loss(model, x, y, y_pred, sample_weight, self.training)
        losses, passes = splitter.split(loss)
        gradients = [self._backward(tape, *one) for one in passes] if self.training else []
        with tf.name_scope("metrics"):
            self.keep_returned(model.compute_metrics(x, y, y_pred, sample_weight=sample_weight))
        change = [after - start for after, start in zip(state.statistics, before, strict=False)]
        return Part(tf.cast(rows, tf.float32), losses, splitter.outputs, gradients, change)

    def _keep_graph(self) -> None:
        if self.graph is None and not tf.executing_eagerly():
            self.graph = tf.compat.v1.get_default_graph()

    def _backward(self, tape: tf.GradientTape, target: Share, seed: tf.Tensor) -> Share:
        seed = seed * tf.cast(self.update.scale(), seed.dtype)
        gradients = tape.gradient(target.total, self.model.trainable_weights, output_gradients=seed)
        if self._dense:
            # Keras removes a sparse gradient's duplicates with `tf.unique`, whose dynamic shape is slow under XLA.
            gradients = [one if one is None else tf.convert_to_tensor(one) for one in gradients]
        return Share(gradients, target.weight)

    def keep_returned(self, logs: dict[str, Any] | None) -> None:
        for key, variable in self.state.returned.items() if self.training else ():
            variable.assign(tf.cast(tf.reduce_mean((logs or {})[key]), tf.float32))

    def _whole(self, batch: Any) -> tf.Tensor:
        part = self.forward_and_backward(batch)
        loss = part.losses[0].total
        private.loss_tracker(self.model).update_state(loss, sample_weight=part.rows)
        if not self.training:
            return tf.constant(True)
        with tf.name_scope("update"):
            statistics = [tf.identity(statistic) for statistic in self.state.statistics]
            return self._run_update(loss, part.gradients[0].total, statistics)

    def _part(self, batch: Any) -> tf.Tensor:
        part = self.forward_and_backward(batch)
        shapes = [weight.shape for weight in self.model.trainable_weights]
        shaped = [
            Share([_with_shape(*pair) for pair in zip(one.total, shapes, strict=True)], one.weight)
            for one in part.gradients
        ]
        return self._packer.pack(part._replace(gradients=shaped))

    def _timed_part(self, replica: int, shard: Shard) -> tf.Tensor:
        def work() -> tf.Tensor:
            return self._run_part[replica](shard.batch)

        if self.replicas.count == 1:
            return work()
        if self.in_lockstep:
            # The others wait for this replica's statistics, so it runs even on no rows.
            part = self._run_part[replica](shard.own_rows())
            return tf.where(shard.rows > 0, part, tf.zeros_like(part))
        with self.stopwatch.timing(
            f"compute/{self.replicas.devices.first_replica + replica}", after=shard.batch
        ) as until:
            return until(unless_empty(shard, work, lambda: tf.zeros(self._packer.spec.shape, self._packer.spec.dtype)))

    def _reduce_and_finish(self, parts: list[tf.Tensor]) -> tf.Tensor:
        if self.replicas.count > 1:
            with self.stopwatch.timing("all_reduce", after=parts) as until, tf.name_scope("all_reduce"):
                parts = until(self.replicas.sum(parts))
        with tf.name_scope("update"):
            return self.replicas.each(lambda replica, total: self._run_finish[replica](total, replica), parts)[0]

    def _finish(self, packed: tf.Tensor, replica: int) -> tf.Tensor:
        whole: Part = self._packer.unpack(packed)
        loss = tf.add_n([one.whole() for one in whole.losses])
        # Metrics are summed over the replicas, and each of them has the whole batch's loss by now.
        if self.replicas.devices.first_replica + replica == 0:
            trackers = [private.loss_tracker(self.model), *private.output_loss_trackers(self.model)]
            for tracker, value in zip(trackers, [loss, *(one.whole() for one in whole.output_losses)], strict=False):
                tracker.update_state(value, sample_weight=whole.rows)
        if not self.training:
            return tf.constant(True)
        by_weight = zip(*(one.whole() for one in whole.gradients), strict=True)
        gradients = [tf.add_n(found) if (found := [g for g in terms if g is not None]) else None for terms in by_weight]
        changes = zip(self.state.settled, whole.statistics_change, strict=True)
        return self.update(loss, gradients, [settled + change / self.replicas.count for settled, change in changes])


def unless_empty(shard: Shard, work: Callable, otherwise: Callable) -> Any:
    """An empty shard would give NaN in batch statistics and in any mean."""
    if isinstance(shard.rows, int) and shard.rows:
        return work()
    return tf.cond(tf.convert_to_tensor(shard.rows > 0), work, otherwise)


def _with_shape(gradient: Any, shape: tf.TensorShape) -> tf.Tensor | None:
    return None if gradient is None else tf.reshape(gradient, shape)
