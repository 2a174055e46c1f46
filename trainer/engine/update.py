"""From the whole batch's gradients to new weights: unscale, check finite, clip, apply."""

import warnings

import keras
import tensorflow as tf

from trainer.compilation.compiler import Compiler
from trainer.compilation.hazards import UPDATE_SCOPE
from trainer.engine import fused_updates, gradient_sample, slices
from trainer.engine.shares import Gradient, scaled, shaped_like
from trainer.engine.state import State
from trainer.internals import keras_private, tf_private
from trainer.internals.patching import patched
from trainer.kernels import bridge
from trainer.models.hooks import applies_its_own_way

# Each skip halves the loss scale, so after this many in a row no scale will help.
MAX_SKIPS_IN_A_ROW = 32
# Choosing between a table's old and new values reads all of it, where its update touches a few rows. Above about
# this size that costs a GPU more than waiting for the host does.
LARGEST_SELECTED_TABLES_BYTES = 64 * 2**20


class Update:
    """Applies gradients if they are finite. After too many that are not, it applies none, and counts the tries."""

    def __init__(self, state: State, compiler: Compiler) -> None:
        self.state = state
        self.scaled = state.scales_loss or compiler.plan.scales_loss
        self._clustering, self._either = compiler.clustering, compiler.either
        self._in_cpu_xla = compiler.target.in_cpu_xla
        self._in_gpu_xla = compiler.target.device == "GPU" and compiler.plan.update_in_xla
        self.on_kernels = compiler.plan.update_on_kernels
        self._its_own_way = not state.own_step and applies_its_own_way(state.optimizer)
        self.max_skips = MAX_SKIPS_IN_A_ROW if self.scaled else 1

    def scale(self) -> tf.Tensor | float:
        """What the loss is multiplied by, so that float16 gradients do not underflow."""
        factor = self.state.optimizer.loss_scale_factor or 1.0
        return self.state.loss_scale * factor if self.scaled else factor

    def __call__(self, loss: tf.Tensor, gradients: list[Gradient], statistics: list[tf.Tensor]) -> tf.Tensor:
        """Returns whether training can go on. Every replica is given the same sums, so all decide alike."""
        with tf.name_scope(UPDATE_SCOPE):
            return self._update(loss, gradients, statistics)

    def _update(self, loss: tf.Tensor, gradients: list[Gradient], statistics: list[tf.Tensor]) -> tf.Tensor:
        state = self.state
        gradients = [shaped_like(*pair) for pair in zip(gradients, state.model.trainable_weights, strict=True)]
        gradients = [slices.summed(gradient, state.optimizer, self.on_kernels) for gradient in gradients]
        if self.scaled:
            gradients = [scaled(gradient, 1 / state.loss_scale) for gradient in gradients]
        if self._in_cpu_xla:
            # XLA would sum a bias's gradient from the grads that it was made of, and keep those until now.
            gradients = [tf_private.xla_barrier(one) if isinstance(one, tf.Tensor) else one for one in gradients]
        # One sum per tensor is the cheapest test: an infinity or NaN anywhere survives it.
        guarded = [] if self._its_own_way and not self.scaled else gradients
        sums = self._sums([_values(one) for one in (loss, *guarded, *statistics) if one is not None])
        going = state.skipped_in_a_row < self.max_skips
        good = going & tf.math.is_finite(tf.add_n([tf.cast(total, tf.float32) for total in sums]))
        if (
            self._in_gpu_xla
            and not state.groups()["other"]
            and self._table_bytes(gradients) <= LARGEST_SELECTED_TABLES_BYTES
        ):
            gradient_sample.record(state.gradient_sample, loss, gradients, state.model.trainable_weights)
            self._apply_and_select(good, gradients, statistics)
        else:
            self._apply_in_a_branch(good, loss, gradients, statistics)
        if self.scaled:
            self._adjust_scale(good, going)
        return self.count(good)

    def _sums(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        sums, vectors = [], []
        for x in tensors:
            if not (self.on_kernels and x.dtype == tf.float32 and x.shape.rank):
                sums.append(tf.reduce_sum(x))
            elif x.shape.rank == 1:
                vectors.append(x)  # starting an op costs more than copying a bias
            else:
                sums.append(bridge.op("update", "sum_all")(tf.reshape(x, [-1])))
        return [*sums, bridge.op("update", "sum_all")(tf.concat(vectors, 0))] if vectors else sums

    def _table_bytes(self, gradients: list[Gradient]) -> int:
        pairs = zip(gradients, self.state.model.trainable_weights, strict=True)
        tables = [weight.value for gradient, weight in pairs if isinstance(gradient, tf.IndexedSlices)]
        return sum(table.shape.num_elements() * table.dtype.size for table in tables)

    def _apply_in_a_branch(
        self, good: tf.Tensor, loss: tf.Tensor, gradients: list[Gradient], statistics: list[tf.Tensor]
    ) -> None:
        state = self.state

        def apply() -> None:
            with self._clustering():
                self._apply(gradients)
            for variable, settled, value in zip(state.statistics, state.settled, statistics, strict=True):
                variable.assign(value)
                settled.assign(value)

        def skip() -> None:
            gradient_sample.record(state.gradient_sample, loss, gradients, state.model.trainable_weights)
            self._restore_statistics()

        self._either(good, apply, skip)

    def _restore_statistics(self) -> None:
        for variable, settled in zip(self.state.statistics, self.state.settled, strict=True):
            variable.assign(settled)

    def start_afresh(self) -> None:
        """After diverging. Micro-batches that came after the last try have moved the statistics again."""
        self._restore_statistics()
        self.state.skipped_in_a_row.assign(0)

    def _apply_and_select(self, good: tf.Tensor, gradients: list[Gradient], statistics: list[tf.Tensor]) -> None:
        """The host takes a GPU's branches, and has to wait for the flag. XLA fuses this choice into the update."""
        state = self.state
        updated = [*state.model.trainable_weights, *state.groups()["optimizer"], state.learning_rate]
        before = [variable.value.read_value() for variable in updated]
        self._apply(gradients)
        for variable, old in zip(updated, before, strict=True):
            variable.assign(tf.where(good, variable.value, old))
        for variable, settled, value in zip(state.statistics, state.settled, statistics, strict=True):
            kept = tf.where(good, value, settled.value)
            variable.assign(kept)
            settled.assign(kept)

    def count(self, finite: tf.Tensor) -> tf.Tensor:
        state = self.state
        going = state.skipped_in_a_row < self.max_skips
        state.skipped.assign_add(tf.cast(going & ~finite, tf.int64))
        in_a_row = state.skipped_in_a_row.assign((state.skipped_in_a_row + 1) * tf.cast(~(going & finite), tf.int64))
        return in_a_row < self.max_skips

    def _apply(self, gradients: list[Gradient]) -> None:
        optimizer, weights = self.state.optimizer, self.state.model.trainable_weights
        if not weights:
            warnings.warn("The model has no trainable weights.", stacklevel=1)
            return
        # The gradients are accumulated already. While it applies them, the optimizer counts updates, so that its
        # schedule advances once per update; at other times it counts batches, as Keras expects.
        batches, counter = optimizer.gradient_accumulation_steps, keras_private.batch_counter(optimizer)
        left_to_it, batches = (batches, None) if self._its_own_way else (None, batches)
        if batches:
            counter.assign(counter // batches)
        self.note_learning_rate()
        fused = fused_updates.for_one_update(optimizer, self.on_kernels)
        with patched(optimizer, gradient_accumulation_steps=left_to_it), fused:
            if self.state.scales_loss:
                optimizer.apply(gradients, weights)  # as the `LossScaleOptimizer` around it would
            else:
                optimizer.apply_gradients(zip(gradients, weights, strict=True))
        if batches:
            counter.assign(counter * batches)

    def note_learning_rate(self) -> None:
        # A MultiOptimizer has no one rate.
        if (rate := getattr(self.state.optimizer, "learning_rate", None)) is not None:
            self.state.learning_rate.assign(keras.ops.cast(rate, "float32"))

    def _adjust_scale(self, finite: tf.Tensor, going: tf.Tensor) -> None:
        state = self.state
        steady = tf.where(finite, state.steady_updates + 1, tf.zeros([], tf.int64))
        grow = steady >= state.growth_steps
        state.loss_scale.assign(
            state.loss_scale * tf.where(finite, tf.where(grow, 2.0, 1.0), tf.where(going, 0.5, 1.0))
        )
        state.steady_updates.assign(steady * tf.cast(~grow, tf.int64))


def _values(gradient: Gradient) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
