"""From the whole batch's gradients to new weights: unscale, check finite, clip, apply."""

import warnings
from typing import Any

import keras
import tensorflow as tf

from trainer import private
from trainer.compilation.compiler import Compiler
from trainer.engine.shares import scaled, shaped_like
from trainer.engine.state import State
from trainer.patching import patched

# Each skip halves the loss scale, so after this many in a row no scale will help.
MOST_SKIPS_IN_A_ROW = 32


class Update:
    def __init__(self, state: State, compiler: Compiler) -> None:
        self.state = state
        self.scaled = state.scales_loss or compiler.plan.precision == "mixed_float16"
        self._clustering = compiler.clustering
        self._in_cpu_xla = compiler.setting.in_cpu_xla

    def scale(self) -> Any:
        """What the loss is multiplied by, so that float16 gradients do not underflow."""
        factor = self.state.optimizer.loss_scale_factor or 1.0
        return self.state.loss_scale * factor if self.scaled else factor

    def __call__(self, loss: tf.Tensor, gradients: list[Any], statistics: list[tf.Tensor]) -> tf.Tensor:
        """Returns whether training can go on. Every replica is given the same sums, so all decide alike."""
        with tf.name_scope("update"):
            return self._update(loss, gradients, statistics)

    def _update(self, loss: tf.Tensor, gradients: list[Any], statistics: list[tf.Tensor]) -> tf.Tensor:
        state = self.state
        gradients = [shaped_like(*pair) for pair in zip(gradients, state.model.trainable_weights, strict=True)]
        if self.scaled:
            gradients = [scaled(gradient, 1 / state.loss_scale) for gradient in gradients]
        if self._in_cpu_xla:
            # XLA would sum a bias's gradient from the slopes that it was made of, and keep those until now.
            gradients = [private.xla_barrier(one) if isinstance(one, tf.Tensor) else one for one in gradients]
        # One sum per tensor is the cheapest test: an infinity or NaN anywhere survives it.
        sums = [tf.reduce_sum(_values(one)) for one in (loss, *gradients, *statistics) if one is not None]
        finite = tf.math.is_finite(tf.add_n([tf.cast(total, tf.float32) for total in sums]))

        def apply() -> None:
            with self._clustering():
                self._apply(gradients)
            for variable, settled, value in zip(state.statistics, state.settled, statistics, strict=True):
                variable.assign(value)
                settled.assign(value)

        def skip() -> None:
            for variable, settled in zip(state.statistics, state.settled, strict=True):
                variable.assign(settled)

        tf.cond(finite, apply, skip)
        if self.scaled:
            self._adjust_scale(finite)
        return self.count(finite)

    def count(self, finite: tf.Tensor) -> tf.Tensor:
        state = self.state
        skipped = tf.cast(~finite, tf.int64)
        state.skipped.assign_add(skipped)
        in_a_row = state.skipped_in_a_row.assign((state.skipped_in_a_row + 1) * skipped)
        return in_a_row < (MOST_SKIPS_IN_A_ROW if self.scaled else 1)

    def _apply(self, gradients: list[Any]) -> None:
        optimizer, weights = self.state.optimizer, self.state.model.trainable_weights
        if not weights:
            warnings.warn("The model has no trainable weights.", stacklevel=1)
            return
        # The gradients are accumulated already. While it applies them, the optimizer counts updates, so that its
        # schedule advances once per update; at other times it counts batches, as Keras expects.
        batches, counter = optimizer.gradient_accumulation_steps, private.batch_counter(optimizer)
        if batches:
            counter.assign(counter // batches)
        self.note_learning_rate()
        with patched(optimizer, gradient_accumulation_steps=None):
            optimizer.apply(gradients, weights)
        if batches:
            counter.assign(counter * batches)

    def note_learning_rate(self) -> None:
        # A MultiOptimizer has no one rate.
        if (rate := getattr(self.state.optimizer, "learning_rate", None)) is not None:
            self.state.learning_rate.assign(keras.ops.cast(rate, "float32"))

    def _adjust_scale(self, finite: tf.Tensor) -> None:
        state = self.state
        steady = tf.where(finite, state.steady_updates + 1, tf.zeros([], tf.int64))
        grow = steady >= state.growth_steps
        state.loss_scale.assign(state.loss_scale * tf.where(finite, tf.where(grow, 2.0, 1.0), 0.5))
        state.steady_updates.assign(steady * tf.cast(~grow, tf.int64))


def _values(gradient: Any) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
