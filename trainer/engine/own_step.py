"""A model's own `train_step` or `test_step`, in the place of ours."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from trainer.aliases import Batch, Nest
from trainer.compilation.compiler import Compiler
from trainer.data.batches import leaves_of
from trainer.engine import fused_updates, gradient_sample, slices
from trainer.engine.replicas import OneReplica
from trainer.engine.returned import Returned, flattened, is_number
from trainer.engine.shares import Gradient
from trainer.engine.step import Step
from trainer.engine.variables import all_optimizers, wraps_others
from trainer.feeds import Feed
from trainer.feeds.resident import narrowed
from trainer.feeds.shards import Shard
from trainer.internals.patching import patched


def losses_in(logs: dict[str, Any]) -> list[tf.Tensor]:
    """Only their names tell a step's losses from its other results."""
    return [tf.reduce_mean(tf.cast(value, tf.float32)) for key, value in flattened(logs).items() if "loss" in key]


class OwnStep(Step):
    """Calls the model's method under the plan, and keeps what it returns."""

    def __init__(self, compiler: Compiler, replicas: OneReplica, training: bool, feed: Feed) -> None:
        super().__init__(compiler, replicas, training, 1, feed)
        self.returned = Returned(self.state.returned if training else {})
        # What it sums is out of our sight.
        self.sums_varying_slices = training and not all(leaf.shape.is_fully_defined() for leaf in leaves_of(feed.spec))

    def __call__(self, shards: list[Shard]) -> tf.Tensor:
        # On several replicas the step's optimizer sums the gradients itself, as under `Model.fit`.
        def work(replica: int, shard: Shard) -> tf.Tensor:
            if self.replicas.count == 1:
                return self._run_whole[replica](shard.batch)
            return self.whole(shard.own_rows(), replica)

        with _intercepted(self.state.optimizers if self.replicas.count > 1 else []):
            return self.replicas.each_in_lockstep(work, shards)[0]

    def whole(self, batch: Batch, replica: int = 0) -> tf.Tensor:
        self._keep_graph()
        if self.training:
            self.update.note_learning_rate()
        applied: dict[int, Gradient] = {}
        graph, mark = tf.compat.v1.get_default_graph(), self.checks.mark()

        def note(gradients: list[Gradient], weights: list[keras.Variable]) -> None:
            if tf.compat.v1.get_default_graph() is graph:  # and not a branch of it
                applied.update(zip(map(id, weights), gradients, strict=True))

        # Replicas are traced in threads that take turns, so one must not take the others' patches away.
        optimizers = all_optimizers(self.model) if self.replicas.count == 1 else []
        with self._clustering(), _intercepted(optimizers, note, self.update.on_kernels):
            logs = (self.model.train_step if self.training else self.model.test_step)(narrowed(batch, self._spec)) or {}
        all_hold = self.checks.since(mark)
        if self.replicas.count > 1:
            logs = tf.nest.map_structure(_mean_over_replicas, logs)
        if self.training or replica == 0:
            self.returned.keep(logs)
        if not self.training:
            return tf.constant(True)
        loss = tf.add_n(losses_in(logs) or [tf.zeros([])])
        if not tf.executing_eagerly():
            gradients = [applied.get(id(weight)) for weight in self.model.trainable_weights]
            gradient_sample.record(self.state.gradient_sample, loss, gradients, self.model.trainable_weights)
        return self.update.count(tf.math.is_finite(loss) & (True if all_hold is None else all_hold))


@contextmanager
def _intercepted(
    optimizers: Iterable[keras.Optimizer], note: Callable | None = None, on_kernels: bool = False
) -> Iterator[None]:
    """They update as they would in our step. `note(gradients, weights)` sees what they apply."""

    def apply(optimizer: keras.Optimizer, original: Callable, grads: Nest, trainable_variables: Nest = None) -> Nest:
        grads = [slices.summed(gradient, optimizer, on_kernels) for gradient in grads]
        weights = None if trainable_variables is None else list(trainable_variables)
        if note and weights:
            note(grads, weights)
        with fused_updates.for_one_update(optimizer, on_kernels):
            return original(grads, weights)

    with ExitStack() as stack:
        for optimizer in optimizers:
            if not wraps_others(optimizer):
                stack.enter_context(patched(optimizer, apply=functools.partial(apply, optimizer, optimizer.apply)))
        yield


def _mean_over_replicas(value: Any) -> Any:
    """Of an array, whose shape may differ between replicas, the first replica's stands."""
    if value is None or not is_number(tf.convert_to_tensor(value)):
        return value
    return tf.distribute.get_replica_context().all_reduce("MEAN", tf.cast(value, tf.float32))
