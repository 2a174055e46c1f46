"""A model made ready for some devices and data. It is kept with the model, so a second `fit` compiles nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from trainer.compilation import rewrites
from trainer.compilation.compiler import Compiler, Entry
from trainer.compilation.plan import Plan, Reach
from trainer.config.schema import Config
from trainer.data.batches import rows_of
from trainer.devices import Devices
from trainer.engine import identity, probe
from trainer.engine.program import Program, make_step
from trainer.engine.replicas import OneReplica, replicate
from trainer.engine.state import State
from trainer.engine.variables import all_optimizers, preserved, silenced
from trainer.errors import BadInput
from trainer.feeds import ArrayFeed, Feed
from trainer.internals import keras_private, tf_private
from trainer.models.hooks import applies_its_own_way, has_own, is_users

_KEPT_AS = "_trainer_session"


class Session:
    """A built model, its state on each replica, and the programs that have been compiled for it.

    It lasts as long as `model.train_function`, which is how Keras says that its own trace still holds.
    """

    def __init__(self, model: keras.Model, feed: Feed, config: Config) -> None:
        self.model, self.devices, self.accumulation = model, feed.devices, _accumulation(config, model)
        self._refuse_impossible()
        self._train_function, self._test_function = model.train_function, model.test_function
        self._sample_spec = probe.spec_of(feed.sample)
        self.probed_rows = int(rows_of(feed.sample))
        self.probe = probe.build(model, feed.sample, *_how_to_build(config, feed))
        self.state = State(model, self.probe)
        self.replicas = replicate(self.devices, self.state)
        self.key = _key(model, feed, config)
        self._settings = _settings(model)
        self.standings: dict[str, Any] = {}  # the tuner's, by what it was asked
        self.checked: set[rewrites.Key] = set()
        self.unfit: dict[rewrites.Key, str | None] = {}  # those that did not pass, with how they were wrong
        self._programs: dict[tuple[Plan, str, bool], Program] = {}

    @staticmethod
    def of(model: keras.Model, feed: Feed, config: Config) -> Session:
        model.make_train_function()
        kept = vars(model).get(_KEPT_AS)
        # A summary writer that the step holds is closed by the end of a call.
        if not (kept and kept.is_current and kept.key == _key(model, feed, config) and not kept.writes_summaries):
            # Dropped first, so that two sets of replicas are not held at once.
            kept = vars(model)[_KEPT_AS] = None
            kept = vars(model)[_KEPT_AS] = Session(model, feed, config)
        kept.state.skipped_in_a_row.assign(0)
        kept.replicas.push()
        return kept

    @property
    def is_current(self) -> bool:
        return self.model.train_function is self._train_function

    @property
    def writes_summaries(self) -> bool:
        return self.probe.hazards.writes_summaries

    def traces_as_before(self) -> bool:
        """A trace keeps the Python values that it saw. A new one would take up a change that Keras's does not."""
        if self._settings != _settings(self.model):
            return False
        return probe.trace(self.model, self._sample_spec).fingerprint == self.probe.fingerprint

    def _refuse_impossible(self) -> None:
        model, optimizer = self.model, self.model.optimizer
        if self.accumulation > 1 and has_own(model, "train_step"):
            raise BadInput(
                "train.accumulation_steps cannot apply to the model's own train_step, which makes its own updates. "
                "Give its optimizer gradient_accumulation_steps instead."
            )
        is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        scales = is_users(optimizer) if is_scaler else optimizer is not None and has_own(optimizer, "scale_loss")
        if scales and not has_own(model, "train_step"):
            raise BadInput(
                f"The optimizer {type(optimizer).__name__} scales the loss in its own way, which our step cannot do. "
                "Use Keras's LossScaleOptimizer or loss_scale_factor, or give the model a train_step."
            )
        stateful = [layer.name for layer in keras_private.layers_of(model) if getattr(layer, "stateful", False)]
        if stateful and self.devices.replicas > 1:
            raise BadInput(f"The stateful layer {stateful[0]} keeps a state per row of a batch. Use distribute=single.")

    def program(self, plan: Plan, feed: Feed, training: bool = True) -> Program:
        if not training and self.model.test_function is not self._test_function:
            self._test_function = self.model.test_function
            self._programs = {key: one for key, one in self._programs.items() if one.step.training}
        if not training and plan.loop_in_xla and not isinstance(feed, ArrayFeed):
            plan = plan.per_step()
        plan = plan.as_compiled()
        key = (plan, feed.signature, training)
        if key not in self._programs:
            accumulation = self.accumulation if training else 1
            self._programs[key] = Program(self.replicas, plan, feed, training, accumulation, self.unfit)
        return self._programs[key]

    def lone_step(self, plan: Plan, feed: Feed, steady_shapes: bool) -> Entry:
        """One replica's training step on a batch, outside any loop, to look at."""
        first = Devices(self.devices.names[:1])
        compiler = Compiler(self.model, plan, first, steady_shapes, self.unfit)
        return compiler.entry(make_step(compiler, OneReplica(first, self.state), True, 1, feed).alone, Reach.STEP)

    def keep_only(self, *plans: Plan) -> None:
        """Free the programs of all others."""
        wanted = {plan.as_compiled() for plan in plans}
        kept = wanted | {plan.per_step() for plan in wanted}
        programs = {
            key: one for key, one in self._programs.items() if one.plan in (wanted if one.step.training else kept)
        }
        if len(programs) < len(self._programs):
            self._programs = programs
            gc.collect()  # a graph is full of cycles

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For a step that makes no update: whatever else it changes is put back, on every replica."""
        copies = [copy for one in self.state.changed_without_updates() for copy in self.replicas.copies(one)]
        with preserved(copies), silenced():
            yield


def _how_to_build(config: Config, feed: Feed) -> tuple[bool, bool]:
    """Whether steps run eagerly, and whether replicas or checkpoints need every variable before the first."""
    eager = bool(config.compile.run_eagerly)
    return eager, eager and bool(feed.devices.strategy or config.run_dir or config.model)


def _key(model: keras.Model, feed: Feed, config: Config) -> tuple:
    """What a trace has baked in. As in Keras, other changes to the model need a new `model.compile`."""
    devices = feed.devices
    parts = [model.optimizer, keras_private.loss_tracker(model), devices.strategy, *model.trainable_weights]
    layers = [(layer.trainable, layer.dtype_policy.name) for layer in keras_private.layers_of(model)]
    ways = (_accumulation(config, model), tf_private.determinism_enabled(), _how_to_build(config, feed))
    return (*map(id, parts), *layers, *devices.names, *ways)


def _settings(model: keras.Model) -> tuple:
    """What a trace of the update depends on, and a probe does not show."""
    return [id(weight) for weight in model.trainable_weights], identity.of_optimizers(all_optimizers(model))


def _accumulation(config: Config, model: keras.Model) -> int:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    # In a model's own train step, or with methods of its own, an optimizer accumulates in Keras's way.
    left_to_it = optimizer is None or has_own(model, "train_step") or applies_its_own_way(optimizer)
    return config.train.accumulation_steps or (not left_to_it and optimizer.gradient_accumulation_steps) or 1
