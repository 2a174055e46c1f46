"""Everything that training changes, as variables."""

import keras
import numpy as np
import tensorflow as tf

from trainer.engine import gradient_sample
from trainer.engine.probe import Probe
from trainer.engine.variables import distinct, held_variables, inner_optimizers, optimizers_of, recurrent_states
from trainer.internals import keras_private
from trainer.models.hooks import has_own

INITIAL_LOSS_SCALE = 2.0**15
LOSS_SCALE_GROWTH_STEPS = 2000


def _scalar(name: str, value: float, dtype: str) -> keras.Variable:
    return keras.Variable(value, dtype=dtype, trainable=False, name=name)


def _components(variable: keras.Variable) -> tuple[tf.Variable, ...]:
    value = variable.value
    return (value, *value.values) if isinstance(value, tf.distribute.DistributedValues) else (value,)


class State:
    """Every variable that the traced step touches, whoever owns it, and those that we add."""

    def __init__(self, model: keras.Model, probe: Probe) -> None:
        self.model, self.probe = model, probe
        self.own_step = has_own(model, "train_step")
        touched = probe.variables()
        # A sub-model's optimizer counts if it has been used.
        self._inner_optimizers = [one for one in inner_optimizers(model) if one.built and self.own_step]
        self._outer_optimizers = optimizers_of(model)
        self.optimizers = self._outer_optimizers + self._inner_optimizers
        scaler = model.optimizer if isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) else None
        self.optimizer = scaler.inner_optimizer if scaler else model.optimizer
        self.scales_loss = scaler is not None
        self.growth_steps = scaler.dynamic_growth_steps if scaler else LOSS_SCALE_GROWTH_STEPS

        # Integers are int64, because TensorFlow keeps an int32 variable on the host, where XLA on a GPU cannot read it.
        self.loss_scale = _scalar("loss_scale", INITIAL_LOSS_SCALE, "float32")
        self.steady_updates = _scalar("steady_updates", 0, "int64")
        self.skipped = _scalar("skipped", 0, "int64")
        self.skipped_in_a_row = _scalar("skipped_in_a_row", 0, "int64")
        self.learning_rate = _scalar("learning_rate", 0.0, "float32")
        self._own = [self.loss_scale, self.steady_updates, self.skipped, self.skipped_in_a_row, self.learning_rate]
        if scaler and scaler.built:
            self.loss_scale, self.steady_updates = scaler.dynamic_scale, scaler.step_counter

        self.statistics = [] if self.own_step else self._running_statistics()
        # The statistics as of the last good update, to return to after a bad one.
        self.settled = [keras.Variable(one.numpy(), dtype=one.dtype, trainable=False) for one in self.statistics]
        self.metrics = distinct([variable for metric in model.metrics for variable in metric.variables])
        self.returned = {key: _scalar("returned", 0.0, "float32") for key in probe.returned}
        self._global_seed = keras_private.global_seed_state()

        self.gradient_sample = gradient_sample.variable(len(model.trainable_weights))
        self.failed_check = _scalar("failed_check", 0, "int64")  # its number among the messages, or 0
        self.check_messages: dict[str, int] = {}

        self._others: list[keras.Variable | tf.Variable] = [v for one in self._inner_optimizers for v in one.variables]
        known = {id(part) for one in self.variables() for part in _components(one)}
        held = held_variables([*keras_private.layers_of(model), *self.optimizers])
        self._others += [one for one in distinct(touched + held) if id(one) not in known]

    def take_over(self, earlier: State) -> None:
        """What we count ourselves goes on when the model is compiled again."""
        for own, before in zip(self._own, earlier.groups()["engine"], strict=False):
            own.assign(before)

    def _running_statistics(self) -> list[keras.Variable]:
        layers = [layer for layer in keras_private.layers_of(self.model) if layer.trainable]
        frozen = [layer for layer in keras_private.layers_of(self.model) if not layer.trainable]
        skip = {id(weight) for layer in frozen for weight in layer.weights}
        skip |= {id(one) for layer in layers if isinstance(layer, keras.layers.Normalization) for one in layer.weights}
        weights = [weight for weight in self.model.non_trainable_weights if id(weight) not in skip]
        floats = [weight for weight in weights if keras.backend.is_float_dtype(weight.dtype)]
        # A mask, or a running maximum, may hold infinity by design.
        return [one for one in floats if not self.probe.only_reads(one) and np.isfinite(one.numpy()).all()]

    def groups(self) -> dict[str, list[keras.Variable]]:
        """What a checkpoint holds."""
        return {
            "model": distinct([*self.model.variables, *recurrent_states(self.model)]),
            "optimizer": distinct([variable for one in self._outer_optimizers for variable in one.variables]),
            "metrics": self.metrics,
            "engine": [*self._own, self._global_seed, *self.returned.values()],
            "other": self._others,
        }

    def variables(self) -> list[keras.Variable]:
        """Those that each replica has a copy of. A plain TensorFlow variable cannot be made to stand for another."""
        every = [*keras.tree.flatten(self.groups()), *self.settled, self.gradient_sample, self.failed_check]
        return distinct([one for one in every if isinstance(one, keras.Variable)])

    def changed_without_updates(self) -> list[keras.Variable | tf.Variable]:
        """What a step may change while our update is switched off."""
        frozen = [one for one in self.model.weights if self.probe.only_reads(one)]
        # A model's own step makes its updates regardless, and the probe does not show them.
        unchanged = set(
            map(id, [] if self.own_step else [*frozen, *self.model.trainable_weights, *self.groups()["optimizer"]])
        )
        changing = [one for one in (*self.variables(), *self._others) if id(one) not in unchanged]
        return distinct([*changing, self.loss_scale, self.steady_updates])

    def settle(self) -> None:
        for settled, statistic in zip(self.settled, self.statistics, strict=True):
            settled.assign(statistic)

    def is_finite(self) -> bool:
        floats = [weight for weight in self.model.weights if keras.backend.is_float_dtype(weight.dtype)]
        return all(np.isfinite(weight.numpy()).all() for weight in floats if weight.trainable)
