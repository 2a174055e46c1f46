"""The one step: forward and backward on each replica, accumulate, all-reduce, update.

Evaluation is the same step without the backward pass.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from trainer.aliases import Batch, Nest
from trainer.compilation.compiler import Compiler
from trainer.compilation.plan import Reach
from trainer.data.batches import rows_of
from trainer.devices import on_host
from trainer.engine import micro_batches
from trainer.engine.accumulation import Accumulation
from trainer.engine.carried_checks import CarriedChecks
from trainer.engine.packing import Packed, Packer
from trainer.engine.replicas import OneReplica
from trainer.engine.returned import Returned, flattened
from trainer.engine.shares import LossSplitter, Share, add_gradients
from trainer.engine.state import State
from trainer.engine.stopwatch import stopwatch_for
from trainer.engine.update import Update
from trainer.engine.variables import preserved, silenced
from trainer.feeds import Feed
from trainer.feeds.resident import narrowed
from trainer.feeds.shards import Shard
from trainer.internals import keras_private
from trainer.models.hooks import has_own


class Part(NamedTuple):
    """What a shard adds to the update. Every leaf is summed over replicas and micro-batches."""

    rows: tf.Tensor
    losses: list[Share]
    output_losses: list[Share]
    gradients: list[Share]
    statistics_change: list[tf.Tensor]


def synchronised_layers(model: keras.Model) -> list[keras.Layer]:
    return [
        layer for layer in keras_private.layers_of(model) if getattr(layer, "synchronized", False) and layer.trainable
    ]


class Step:
    """Trains on one batch, or evaluates it. Every plan and every number of replicas runs this same code."""

    def __init__(self, compiler: Compiler, replicas: OneReplica, training: bool, accumulation: int, feed: Feed) -> None:
        self.state: State = replicas.state
        self.model, self.replicas, self.training = self.state.model, replicas, training
        self.update = Update(self.state, compiler)
        self._clustering = compiler.clustering
        self.stopwatch = stopwatch_for(replicas.devices, training and not compiler.plan.loop_in_xla, accumulation)
        self._micro_batches = compiler.plan.savings.micro_batches
        self.in_parts = replicas.count > 1 or accumulation > 1 or self._micro_batches > 1
        self.in_lockstep = training and replicas.count > 1 and bool(synchronised_layers(self.model))
        self._usual_rows = feed.batch_rows / replicas.count
        self._spec = feed.spec
        self.graph: tf.Graph | None = None  # the first one traced, to look at
        self.returned = Returned(self.state.returned if training or not self.state.own_step else {})
        self.checks = CarriedChecks(compiler, replicas)
        self.sums_varying_slices = False  # an embedding's gradient, whose length changes with the batch
        self._packer = Packer()
        self.accumulation = Accumulation(accumulation, self._packer, replicas.devices)

        # An XLA program reads one replica's variables, so each replica has its own.
        def per_replica(function: Callable, *reaches: Reach) -> list[Callable]:
            named = [function] if replicas.count == 1 else [_in_scope(function, f"replica{n}") for n in replicas.local]
            return [compiler.region(one, *reaches) for one in named]

        self._run_whole = per_replica(self.whole, Reach.STEP)
        self._run_update = compiler.region(self.update.__call__, Reach.UPDATE)
        self._run_part = per_replica(self._part, Reach.STEP)
        self._run_finish = per_replica(self._finish, Reach.STEP, Reach.UPDATE)

    def __call__(self, shards: list[Shard]) -> tf.Tensor:
        """Returns whether training can go on."""
        if not self.in_parts:
            return self.replicas.each(lambda replica, shard: self._run_whole[replica](shard.batch), shards)[0]
        each = self.replicas.each_in_lockstep if self.in_lockstep else self.replicas.each
        parts = each(self._timed_part, shards)
        for shard, part in zip(shards, parts, strict=True):
            if not (isinstance(shard.rows, int) and shard.rows == 0):
                self.sums_varying_slices |= any(one.values.shape[0] is None for one in part.slices)
        if self.accumulation.steps == 1:
            return self._reduce_and_finish(parts)
        self.replicas.each(self.accumulation.add, parts)
        return tf.cond(self.accumulation.count_and_is_due(), self.flush, lambda: tf.constant(True))

    def flush(self) -> tf.Tensor:
        """Update with what is accumulated. The loop also calls it when an epoch ends between two updates."""
        return self._reduce_and_finish(self.replicas.each(self.accumulation.take))

    def steps_past_divergence(self) -> int | None:
        """How many steps of the last block ran idle after training diverged, or None if it has not.

        Reading every device's count is also the wait for each of them that ends a timing.
        """
        skips = max(int(copy.numpy()) for copy in self.replicas.copies(self.state.skipped_in_a_row))
        if skips < self.update.max_skips or not self.training:
            return None
        self.replicas.each(lambda _: self.update.start_afresh())
        return self.accumulation.steps_since(skips - self.update.max_skips)

    def forward_and_backward(self, batch: Batch) -> Part:
        self._keep_graph()
        with self._clustering():
            return self._forward_and_backward(batch)

    def _forward_and_backward(self, batch: Batch) -> Part:
        model, state = self.model, self.state
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(narrowed(batch, self._spec))
        rows, mark = rows_of(x), self.checks.mark()
        before = [tf.identity(statistic) for statistic in state.statistics] if self.in_parts else []
        with tf.GradientTape(persistent=self.in_parts, watch_accessed_variables=self.training) as tape:
            y_pred = keras_private.call_model(model, x, self.training)
            splitter = LossSplitter(model, tape, rows, self._usual_rows, whole=not self.in_parts)
            with splitter.watching():
                loss = keras_private.compute_loss(model, x, y, y_pred, sample_weight, self.training)
        losses, passes = splitter.split(loss)
        gradients = splitter.gradients(passes, self.update.scale()) if self.training else []
        with tf.name_scope("metrics"):
            if not self.in_parts:
                keras_private.loss_tracker(model).update_state(losses[0].total, sample_weight=tf.cast(rows, tf.float32))
            self._keep_returned(model.compute_metrics(x, y, y_pred, sample_weight=sample_weight) or {})
        if (all_hold := self.checks.since(mark)) is not None:
            # A loss that is not finite is what stops an update, on every replica.
            total = losses[-1].total
            losses[-1] = losses[-1]._replace(total=tf.where(all_hold, total, tf.cast(float("nan"), total.dtype)))
        change = [after - start for after, start in zip(state.statistics, before, strict=False)]
        return Part(tf.cast(rows, tf.float32), losses, splitter.outputs, gradients, change)

    def _keep_graph(self) -> None:
        if self.graph is None and not tf.executing_eagerly():
            self.graph = tf.compat.v1.get_default_graph()

    def _keep_returned(self, logs: dict[str, Nest]) -> None:
        if not has_own(self.model, "compute_metrics"):
            return
        if self.in_parts:
            # A part's own reading of a metric says nothing of the whole batch.
            metrics = self.model.get_metrics_result()
            self.returned.keep({key: value for key, value in flattened(logs).items() if key not in metrics})
            self.returned.names = set(logs)
        else:
            self.returned.keep(logs)

    def whole(self, batch: Batch) -> tf.Tensor:
        part = self.forward_and_backward(batch)
        loss = part.losses[0].total
        if not self.training:
            return tf.constant(True)
        statistics = [tf.identity(statistic) for statistic in self.state.statistics]
        return self._run_update(loss, part.gradients[0].total, statistics)

    def alone(self, batch: Batch) -> tf.Tensor:
        """The step of a single replica without accumulation, as one function, to look at."""
        return self._finish(self._part(batch), 0) if self.in_parts else self.whole(batch)

    def _part(self, batch: Batch) -> Packed:
        if self._micro_batches == 1:
            return self._packer.pack(self.forward_and_backward(batch))
        return self._packer.pack(
            micro_batches.summed(self.forward_and_backward, batch, self._micro_batches, self.model)
        )

    def _timed_part(self, replica: int, shard: Shard) -> Packed:
        def work() -> Packed:
            return self._run_part[replica](shard.batch)

        if self.replicas.count == 1:
            return work()
        if self.in_lockstep:
            # The others wait for this replica's statistics, so it runs even on no rows.
            part = self._run_part[replica](shard.own_rows())
            undefined = tf.equal(shard.rows, 0) & tf.math.is_nan(part.vector)  # means over no rows
            return part._replace(vector=tf.where(undefined, tf.zeros_like(part.vector), part.vector))
        if tf.executing_eagerly() and not shard.rows and not self._packer.knows_layout:
            # A trace would take both branches, and so learn what zeros to send.
            with preserved(self.state.changed_without_updates()), silenced():
                work()
        lap = f"compute/{self.replicas.devices.first_replica + replica}"
        with self.stopwatch.timing(lap, shard.batch, [self.replicas.devices.names[replica]]) as until:
            return until(unless_empty(shard, work, self._packer.zeros))

    def _reduce_and_finish(self, parts: list[Packed]) -> tf.Tensor:
        if self.replicas.count > 1:
            parts = self.replicas.each(lambda _, part: self._packer.shaped(part), parts)
            with self.stopwatch.timing("all_reduce", parts, self.replicas.devices.names) as until:
                with tf.name_scope("all_reduce"):
                    parts = self.replicas.sum(parts)
                until(parts)
        return self.replicas.each(lambda replica, total: self._run_finish[replica](total, replica), parts)[0]

    def _finish(self, packed: Packed, replica: int) -> tf.Tensor:
        whole: Part = self._packer.unpack(packed)
        loss = tf.add_n([one.whole() for one in whole.losses])
        # Metrics are summed over the replicas, and each of them has the whole batch's loss by now.
        if self.replicas.devices.first_replica + replica == 0:
            trackers = [keras_private.loss_tracker(self.model), *keras_private.output_loss_trackers(self.model)]
            for tracker, value in zip(trackers, [loss, *(one.whole() for one in whole.output_losses)], strict=False):
                tracker.update_state(value, sample_weight=whole.rows)
        if not self.training:
            return tf.constant(True)
        by_weight = zip(*(one.whole() for one in whole.gradients), strict=True)
        gradients = [add_gradients(*pair) for pair in zip(by_weight, self.model.trainable_weights, strict=True)]
        changes = zip(self.state.settled, whole.statistics_change, strict=True)
        return self.update(loss, gradients, [settled + change / self.replicas.count for settled, change in changes])


def unless_empty(shard: Shard, work: Callable, otherwise: Callable) -> Packed:
    """An empty shard would give NaN in batch statistics and in any mean."""
    if isinstance(shard.rows, int) and shard.rows:
        return work()
    with on_host():
        has_rows = tf.convert_to_tensor(shard.rows > 0)
    return tf.cond(has_rows, work, otherwise)


def _in_scope(function: Callable, scope: str) -> Callable:
    """A profile tells virtual devices apart by their ops' names."""

    def replica_work(*arguments: Nest) -> Nest:
        with tf.name_scope(scope):
            return function(*arguments)

    return replica_work
