"""Everything that training changes, as variables."""

from contextlib import AbstractContextManager

import keras
import numpy as np
import tensorflow as tf

from trainer.engine.building import Built
from trainer.engine.variables import distinct, optimizers_of, preserved, recurrent_states
from trainer.internals import keras_private
from trainer.models.hooks import has_own

INITIAL_LOSS_SCALE = 2.0**15
LOSS_SCALE_GROWTH_STEPS = 2000


def _scalar(name: str, value: float, dtype: str) -> keras.Variable:
    return keras.Variable(value, dtype=dtype, trainable=False, name=name)


class State:
    """The variables of a built model, its optimizers and its metrics, and those that the step adds."""

    def __init__(self, model: keras.Model, built: Built) -> None:
        self.model, self.built = model, built
        self.own_step = has_own(model, "train_step")
        self.optimizers = optimizers_of(model)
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
        self.returned = {key: _scalar("returned", 0.0, "float32") for key in built.returned}
        self._global_seed = keras_private.global_seed_state()

    def _running_statistics(self) -> list[keras.Variable]:
        layers = [layer for layer in keras_private.layers_of(self.model) if layer.trainable]
        frozen = [layer for layer in keras_private.layers_of(self.model) if not layer.trainable]
        skip = {id(weight) for layer in frozen for weight in layer.weights}
        skip |= {id(one) for layer in layers if isinstance(layer, keras.layers.Normalization) for one in layer.weights}
        weights = [weight for weight in self.model.non_trainable_weights if id(weight) not in skip]
        return [weight for weight in weights if keras.backend.is_float_dtype(weight.dtype)]

    def groups(self) -> dict[str, list[keras.Variable]]:
        """What a checkpoint holds."""
        return {
            "model": distinct([*self.model.variables, *recurrent_states(self.model)]),
            "optimizer": distinct([variable for one in self.optimizers for variable in one.variables]),
            "metrics": self.metrics,
            "engine": [*self._own, self._global_seed, *self.returned.values()],
        }

    def variables(self) -> list[keras.Variable]:
        return distinct([*keras.tree.flatten(self.groups()), *self.settled])

    def preserved(self, updates: bool = True) -> AbstractContextManager:
        """Puts everything back afterwards, also plain TensorFlow variables that the user's layers hold.

        Without `updates`, there is no need to copy the weights and the optimizer.
        """
        updated = set() if updates else set(map(id, [*self.model.trainable_weights, *self.groups()["optimizer"]]))
        changing = [variable for variable in self.variables() if id(variable) not in updated]
        held = [value for layer in keras_private.layers_of(self.model) for value in vars(layer).values()]
        held = [value.state if isinstance(value, tf.random.Generator) else value for value in held]
        return preserved(changing + [value for value in held if isinstance(value, tf.Variable)])

    def settle(self) -> None:
        for settled, statistic in zip(self.settled, self.statistics, strict=True):
            settled.assign(statistic)

    def is_finite(self) -> bool:
        floats = [weight for weight in self.model.weights if keras.backend.is_float_dtype(weight.dtype)]
        return all(np.isfinite(weight.numpy()).all() for weight in floats if weight.trainable)
