"""Everything that training changes, as variables."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer import private
from trainer.compilation.compiler import Compiler
from trainer.compilation.plan import Plan
from trainer.compilation.rewrites import Setting
from trainer.engine import flops
from trainer.engine.batches import rows_of
from trainer.errors import BadInput
from trainer.models.hooks import has_own
from trainer.patching import patched

INITIAL_LOSS_SCALE = 2.0**15
LOSS_SCALE_GROWTH_STEPS = 2000


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """A model with its own train step may hold several, and an optimizer may wrap others."""
    held = list(vars(model).values())
    held += [one for group in held if isinstance(group, list | tuple) for one in group]
    held += [one for group in held if isinstance(group, dict) for one in group.values()]
    found = [one for one in held if isinstance(one, keras.Optimizer)]
    for optimizer in found:
        found += getattr(optimizer, "optimizers", [])
        found += [optimizer.inner_optimizer] if hasattr(optimizer, "inner_optimizer") else []
    return _distinct(found)


def _distinct(items: Sequence[Any]) -> list[Any]:
    return list({id(item): item for item in items}.values())


def _scalar(name: str, value: float, dtype: str) -> keras.Variable:
    return keras.Variable(value, dtype=dtype, trainable=False, name=name)


def _only_build(optimizer: keras.Optimizer, gradients: Any, trainable_variables: Any = None) -> None:
    if not optimizer.built:
        optimizer.build(list(trainable_variables))


def _compact(value: Any) -> np.ndarray:
    """A fresh optimizer's state is twice the model's size, and all zeros."""
    value = np.asarray(value)
    return value if value.dtype == object or value.any() else np.broadcast_to(np.zeros([], value.dtype), value.shape)


@contextmanager
def preserved(variables: Sequence[keras.Variable]) -> Iterator[None]:
    values = [_compact(variable.numpy()) for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


class State:
    def __init__(self, model: keras.Model, sample: Any, eager: bool) -> None:
        self.model = model
        self._eager = eager
        self.flops_per_example = self.convolution_share = 0.0
        self.convolves = any("Conv" in type(layer).__name__ for layer in private.layers_of(model))
        self.own_step = has_own(model, "train_step")
        with model.distribute_strategy.scope():
            returned = self._build_own_step(sample) if self.own_step else self._build(sample)
            model.reset_metrics()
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
        self.metrics = _distinct([variable for metric in model.metrics for variable in metric.variables])
        self.returned = {key: _scalar("returned", 0.0, "float32") for key in returned}
        self._global_seed = private.global_seed_state()

    def _build(self, sample: Any) -> list[str]:
        """Run eagerly, where a misfit of model and data gives the clearest error, and change nothing."""
        model = self.model
        x, y, weights = keras.utils.unpack_x_y_sample_weight(sample)
        with self._leaving_no_trace():
            with flops.counted() as counts:
                y_pred = private.call_model(model, x, training=False)
            self.flops_per_example = flops.PASSES_PER_STEP * counts.total() / int(rows_of(x))
            self.convolves = any("Conv" in op for op in counts)
            self.convolution_share = sum(counts[op] for op in counts if "Conv" in op) / max(counts.total(), 1)
            if not all(layer.built for layer in private.layers_of(model)):
                with self._leaving_no_trace():
                    private.call_model(model, x, training=True)
            private.compute_loss(model, x, y, y_pred, weights, training=False)
            returned = model.compute_metrics(x, y, y_pred, sample_weight=weights)
        if model.optimizer is None:
            raise BadInput("The model has no optimizer. Pass one to model.compile().")
        if not model.optimizer.built:
            with keras.name_scope(model.optimizer.name):
                model.optimizer.build(model.trainable_variables)
        return [key for key in returned or {} if key not in model.get_metrics_result()]

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        model = self.model
        unbuilt = [layer for layer in private.layers_of(model) if not layer.built]
        frozen = {id(weight) for layer in private.layers_of(model) if not layer.trainable for weight in layer.weights}
        changing = [variable for variable in model.non_trainable_variables if id(variable) not in frozen]
        changing += self._recurrent_states()
        with preserved([*changing, private.global_seed_state()]):
            yield
        for layer in unbuilt:
            if getattr(layer, "stateful", False):
                layer.reset_state()

    def _build_own_step(self, sample: Any) -> list[str]:
        """Only the step knows which optimizers and metrics it uses. Tracing it builds them, and runs nothing."""
        model = self.model

        def step(batch: Any) -> Any:
            return model.distribute_strategy.run(model.train_step, args=(batch,))

        if not self._eager:
            return list(Compiler(model, Plan(), Setting("CPU")).entry(step).trace(sample).structured_outputs or {})
        # A step that cannot be traced is run for real, with optimizers that only build.
        with ExitStack() as stack:
            stack.enter_context(self._leaving_no_trace())
            for optimizer in optimizers_of(model):
                stack.enter_context(patched(optimizer, apply=functools.partial(_only_build, optimizer)))
            return list(step(sample) or {})

    def _recurrent_states(self) -> list[keras.Variable]:
        """Keras does not count these among a layer's variables."""
        stateful = [layer for layer in private.layers_of(self.model) if getattr(layer, "stateful", False)]
        states = keras.tree.flatten([getattr(layer, "states", None) for layer in stateful])
        return [state for state in states if isinstance(state, keras.Variable)]

    def _running_statistics(self) -> list[keras.Variable]:
        layers = [layer for layer in private.layers_of(self.model) if layer.trainable]
        frozen = [layer for layer in private.layers_of(self.model) if not layer.trainable]
        skip = {id(weight) for layer in frozen for weight in layer.weights}
        skip |= {id(one) for layer in layers if isinstance(layer, keras.layers.Normalization) for one in layer.weights}
        weights = [weight for weight in self.model.non_trainable_weights if id(weight) not in skip]
        return [weight for weight in weights if keras.backend.is_float_dtype(weight.dtype)]

    def groups(self) -> dict[str, list[keras.Variable]]:
        """What a checkpoint holds."""
        return {
            "model": _distinct([*self.model.variables, *self._recurrent_states()]),
            "optimizer": _distinct([variable for one in self.optimizers for variable in one.variables]),
            "metrics": self.metrics,
            "engine": [*self._own, self._global_seed, *self.returned.values()],
        }

    def variables(self) -> list[keras.Variable]:
        return _distinct([*keras.tree.flatten(self.groups()), *self.settled])

    def preserved(self, updates: bool = True) -> Any:
        """Puts everything back afterwards, also plain TensorFlow variables that the user's layers hold.

        Without `updates`, there is no need to copy the weights and the optimizer.
        """
        updated = set() if updates else set(map(id, [*self.model.trainable_weights, *self.groups()["optimizer"]]))
        changing = [variable for variable in self.variables() if id(variable) not in updated]
        held = [value for layer in private.layers_of(self.model) for value in vars(layer).values()]
        held = [value.state if isinstance(value, tf.random.Generator) else value for value in held]
        return preserved(changing + [value for value in held if isinstance(value, tf.Variable)])

    def settle(self) -> None:
        for settled, statistic in zip(self.settled, self.statistics, strict=True):
            settled.assign(statistic)

    def is_finite(self) -> bool:
        floats = [weight for weight in self.model.weights if keras.backend.is_float_dtype(weight.dtype)]
        return all(np.isfinite(weight.numpy()).all() for weight in floats if weight.trainable)
