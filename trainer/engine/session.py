"""A model made ready for some devices and data. It is kept with the model, so a second `fit` compiles nothing."""

import gc
from dataclasses import replace
from typing import Any

import keras

from trainer.compilation.plan import Plan
from trainer.config.schema import Config
from trainer.devices import Devices
from trainer.engine.building import build
from trainer.engine.program import Program
from trainer.engine.replicas import replicate
from trainer.engine.state import State
from trainer.errors import BadInput
from trainer.feeds import ArrayFeed, Feed
from trainer.internals import keras_private, tf_private
from trainer.models.hooks import has_own

_KEPT_AS = "_trainer_session"


class Session:
    """A built model, its state on each replica, and the programs that have been compiled for it."""

    def __init__(self, model: keras.Model, devices: Devices, feed: Feed, accumulation: int, eager: bool) -> None:
        self.model, self.devices, self.accumulation = model, devices, accumulation
        self._refuse_impossible()
        self.state = State(model, build(model, feed.sample, devices, eager))
        self.replicas = replicate(devices, self.state)
        self.key = _key(model, devices, accumulation)
        self.decisions: dict[str, Any] = {}  # the tuner's, by what it was asked
        self._programs: dict[tuple[Plan, str, bool], Program] = {}

    @staticmethod
    def of(model: keras.Model, devices: Devices, feed: Feed, config: Config) -> "Session":
        accumulation, eager = _accumulation(config, model), bool(config.compile.run_eagerly)
        kept = vars(model).get(_KEPT_AS)
        if kept is None or kept.key != _key(model, devices, accumulation):
            kept = vars(model)[_KEPT_AS] = Session(model, devices, feed, accumulation, eager)
        kept.state.skipped_in_a_row.assign(0)
        kept.replicas.push()
        return kept

    def _refuse_impossible(self) -> None:
        if self.accumulation > 1 and has_own(self.model, "train_step"):
            raise BadInput(
                "train.accumulation_steps cannot apply to the model's own train_step, which makes its own updates. "
                "Give its optimizer gradient_accumulation_steps instead."
            )
        stateful = [layer.name for layer in keras_private.layers_of(self.model) if getattr(layer, "stateful", False)]
        if stateful and self.devices.replicas > 1:
            raise BadInput(f"The stateful layer {stateful[0]} keeps a state per row of a batch. Use distribute=single.")

    def program(self, plan: Plan, feed: Feed, training: bool = True) -> Program:
        if not training and plan.loop_in_xla and not isinstance(feed, ArrayFeed):
            plan = plan.per_step()
        # How many steps a call runs is an argument, and no part of the compiled program.
        plan = replace(plan, steps_per_execution=None)
        key = (plan, repr(feed.spec), training)
        if key not in self._programs:
            self._programs[key] = Program(self.replicas, plan, feed, training, self.accumulation if training else 1)
        return self._programs[key]

    def keep_only(self, plan: Plan) -> None:
        """Free the plans that lost a race."""
        plan = replace(plan, steps_per_execution=None)
        if any(one.plan != plan for one in self._programs.values()):
            self._programs = {key: one for key, one in self._programs.items() if one.plan == plan}
            gc.collect()  # a graph is full of cycles


def _key(model: keras.Model, devices: Devices, accumulation: int) -> tuple:
    """What a trace has baked in. As in Keras, other changes to the model need a new `model.compile`."""
    parts = [model.optimizer, keras_private.loss_tracker(model), devices.strategy, *model.trainable_weights]
    layers = [(layer.trainable, layer.dtype_policy.name) for layer in keras_private.layers_of(model)]
    return (*map(id, parts), *layers, *devices.names, accumulation, tf_private.determinism_enabled())


def _accumulation(config: Config, model: keras.Model) -> int:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    # In a model's own train step, its optimizer accumulates in Keras's way.
    its_own = None if has_own(model, "train_step") else getattr(optimizer, "gradient_accumulation_steps", None)
    return config.train.accumulation_steps or its_own or 1
