"""A model made ready for some devices and data. It is kept with the model, so a second `fit` compiles nothing."""

import gc
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from trainer import private
from trainer.compilation.plan import Plan
from trainer.devices import Devices
from trainer.engine.building import build
from trainer.engine.program import Program
from trainer.engine.replicas import replicate, weight_devices
from trainer.engine.state import State
from trainer.engine.step import synchronised_layers
from trainer.errors import BadInput
from trainer.feeds import ArrayFeed, Feed
from trainer.models.hooks import has_own

_KEPT_AS = "_trainer_session"


class Session:
    def __init__(self, model: keras.Model, devices: Devices, feed: Feed, accumulation: int, eager: bool) -> None:
        self.model, self.devices, self.accumulation = model, devices, accumulation
        self._refuse_impossible()
        self.state = State(model, build(model, feed.sample, devices, eager))
        self.replicas = replicate(devices, self.state)
        self.key = _key(model, devices, accumulation)
        self.cudnn_refusal: str | None = None  # why cuDNN cannot take the current data
        self.decisions: dict[str, Any] = {}  # the tuner's, by what it was asked
        self._programs: dict[Any, Program] = {}

    @staticmethod
    def of(model: keras.Model, devices: Devices, feed: Feed, accumulation: int, eager: bool) -> "Session":
        kept = vars(model).get(_KEPT_AS)
        if kept is None or kept.key != _key(model, devices, accumulation):
            kept = vars(model)[_KEPT_AS] = Session(model, devices, feed, accumulation, eager)
        return kept

    def _refuse_impossible(self) -> None:
        if self.accumulation > 1 and has_own(self.model, "train_step"):
            raise BadInput(
                "train.accumulation_steps cannot apply to the model's own train_step, which makes its own updates. "
                "Give its optimizer gradient_accumulation_steps instead."
            )
        stateful = [layer.name for layer in private.layers_of(self.model) if getattr(layer, "stateful", False)]
        if stateful and self.devices.replicas > 1:
            raise BadInput(f"The stateful layer {stateful[0]} keeps a state per row of a batch. Use distribute=single.")

    def obstacle(self, plan: Plan, feed: Feed) -> str | None:
        """Why this plan cannot run here, and the way round, if that is known without trying."""
        several, own_step = self.devices.replicas > 1, self.state.own_step
        specs = [spec for spec in tf.nest.flatten(feed.spec) if spec is not None]
        synchronised = synchronised_layers(self.model) if several else []
        checks = [
            (
                plan.xla_reach == "block" and (several or self.accumulation > 1 or not isinstance(feed, ArrayFeed)),
                "compile.xla_reach=block needs arrays that fit on one device, and no accumulation. "
                "Use compile.xla_reach=step.",
            ),
            (
                own_step and several and plan.jit_compile,
                "XLA on several replicas cannot run the model's own train_step, which sums gradients across them. "
                "Use compile=graph or distribute=single.",
            ),
            (
                own_step and plan.xla_reach == "update",
                "compile.xla_reach=update cannot reach into the model's own train_step. Use compile.xla_reach=step.",
            ),
            (
                own_step and plan.precision == "mixed_float16" and not self.state.scales_loss,
                "mixed_float16 needs loss scaling, which the model's own train_step must do itself. "
                "Compile it with a LossScaleOptimizer, or use compile.precision=mixed_bfloat16.",
            ),
            (
                synchronised and (plan.model_in_xla or plan.xla_reach == "clusters"),
                f"XLA cannot compile the synchronized BatchNormalization {synchronised and synchronised[0].name}, "
                "which waits for the other replicas. Use compile=graph, or compile.xla_reach=update.",
            ),
            (
                plan.model_in_xla and any(not isinstance(s, tf.TensorSpec) or s.dtype == tf.string for s in specs),
                "XLA cannot take string, ragged or sparse inputs. Use compile=graph, or compile.xla_reach=update.",
            ),
            (
                plan.jit_compile and not self.devices.strategy and len(weight_devices(self.model)) > 1,
                "XLA cannot compile a model whose weights are on several devices. Use compile=graph.",
            ),
            (not plan.model_in_xla and self.cudnn_refusal, self.cudnn_refusal),
            (
                plan.precision == "bfloat16_products" and not (plan.model_in_xla and "flat_dense" in plan.rewrites),
                "compile.precision=bfloat16_products works in rewritten layers under XLA on a CPU. "
                "Use compile=xla compile.rewrites=true.",
            ),
            (
                self.devices.kind == "TPU"
                and not (plan.xla_reach == "step" and all(spec.shape.is_fully_defined() for spec in specs)),
                "A TPU needs compile=xla and static shapes. Batch a tf.data.Dataset with drop_remainder=True.",
            ),
        ]
        return next((message for blocked, message in checks if blocked), None)

    def program(self, plan: Plan, feed: Feed, training: bool = True) -> Program:
        if not training and plan.xla_reach == "block" and not isinstance(feed, ArrayFeed):
            plan = replace(plan, xla_reach="step")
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
    parts = [model.optimizer, private.loss_tracker(model), devices.strategy, *model.trainable_weights]
    layers = [(layer.trainable, layer.dtype_policy.name) for layer in private.layers_of(model)]
    return (*map(id, parts), *layers, *devices.names, accumulation, private.determinism_enabled())
