"""A model's own `train_step` or `test_step`, in the place of ours."""

from typing import Any

import tensorflow as tf

from trainer.aliases import Batch
from trainer.compilation.compiler import Compiler
from trainer.data.batches import leaves_of
from trainer.engine.replicas import OneReplica
from trainer.engine.step import Step
from trainer.feeds import Feed
from trainer.feeds.resident import narrowed
from trainer.feeds.shards import Shard


def losses_in(logs: dict[str, Any]) -> list[tf.Tensor]:
    """Only their names tell a step's losses from its other results."""
    return [tf.reduce_mean(tf.cast(value, tf.float32)) for key, value in logs.items() if "loss" in key]


class OwnStep(Step):
    """Calls the model's method under the plan, and keeps what it returns."""

    def __init__(self, compiler: Compiler, replicas: OneReplica, training: bool, feed: Feed) -> None:
        super().__init__(compiler, replicas, training, 1, feed)
        self.returned = self.state.returned if training else {}
        # What it sums is out of our sight.
        self.sums_varying_slices = training and not all(leaf.shape.is_fully_defined() for leaf in leaves_of(feed.spec))

    def __call__(self, shards: list[Shard]) -> tf.Tensor:
        # On several replicas the step's optimizer sums the gradients itself, as under `Model.fit`.
        def work(replica: int, shard: Shard) -> tf.Tensor:
            if self.replicas.count == 1:
                return self._run_whole[replica](shard.batch)
            return self.whole(shard.own_rows(), replica)

        return self.replicas.each_in_lockstep(work, shards)[0]

    def whole(self, batch: Batch, replica: int = 0) -> tf.Tensor:
        self._keep_graph()
        if self.training:
            self.update.note_learning_rate()
        with self._clustering():
            logs = (self.model.train_step if self.training else self.model.test_step)(narrowed(batch, self._spec)) or {}
        scalars = {key: tf.reduce_mean(tf.cast(value, tf.float32)) for key, value in logs.items()}
        if self.replicas.count > 1:
            scalars = tf.distribute.get_replica_context().all_reduce("MEAN", scalars)
        if self.training or replica == 0:
            self.keep_returned(scalars)
        losses = losses_in(scalars)
        return self.update.count(tf.math.is_finite(tf.add_n(losses))) if self.training and losses else tf.constant(True)
