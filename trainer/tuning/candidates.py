"""The plans that a config leaves open, the likely ones first."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import keras

from trainer import private
from trainer.compilation import rewrites
from trainer.compilation.plan import Plan
from trainer.compilation.rewrites.base import has_steady_shapes
from trainer.config.schema import Compile
from trainer.devices import cudnn, hardware
from trainer.job import Prepared


class Costs(NamedTuple):
    """Rough figures for a first guess. They decide only whether a short run waits for XLA."""

    flops_per_second: float
    step_seconds_per_weight: float
    xla_saving: float  # as a share of the step
    xla_seconds: float
    xla_seconds_per_weight: float


# The CPU's are from two cores. The GPU's are estimates: its arithmetic is a hundred times as fast, each weight costs
# some twenty launches of a kernel, and XLA spends seconds on trying kernels out.
CPU_COSTS = Costs(2e11, 5e-5, 0.45, 0.3, 0.02)
GPU_COSTS = Costs(2e13, 1.5e-4, 0.5, 2.0, 0.1)
STEPS_IN_AN_UNKNOWN_EPOCH = 200


class Space:
    def __init__(self, config: Compile, ready: Prepared) -> None:
        self.config, self.ready, self.session = config, ready, ready.session
        self.device = ready.session.devices.kind
        self.steps = ready.planned_steps or STEPS_IN_AN_UNKNOWN_EPOCH * (ready.schedule.epochs or 1)
        self.base = Plan(
            run_eagerly=bool(config.run_eagerly),
            keep_float32=tuple(config.keep_float32),
            grappler=tuple((name, on) for name, on in vars(config.grappler).items() if on is not None),
            # Left to itself, the tuner takes a graph over a limit that the model might reach.
            loop_limit=config.loop_limit if config.jit_compile or config.xla_reach else None,
            steps_per_execution=config.steps_per_execution,
        )
        self._has_cudnn_layers = self.device == "GPU" and bool(cudnn.layers_of(self.session.model))
        self.reaches = self._reaches()
        self.precisions = self._precisions()

    def _reaches(self) -> list[str | None]:
        config = self.config
        if config.run_eagerly or config.jit_compile is False:
            return [None]
        if config.xla_reach:
            return [config.xla_reach]
        if self.device == "TPU":
            return ["step"]
        if config.jit_compile:
            # XLA cannot compile cuDNN, which is likely faster than the loop that it can.
            beside_cudnn: list[str | None] = ["update"] if self._has_cudnn_layers else []
            return [*beside_cudnn, "step", *["block"] * config.measure]
        return [None, "update", "step", "block"] if config.measure else [None]

    def _precisions(self) -> list[str | None]:
        asked = self.config.precision
        if asked == "mixed_on_gpu":
            return [hardware.fast_mixed_precision(self.device) if self.device != "CPU" else "float32"]
        return [None, *self.lower_precisions()] if asked == "auto" else [asked]

    def lower_precisions(self) -> list[str]:
        """Without instructions for it, a 16-bit type is many times slower."""
        mixed = hardware.fast_mixed_precision(self.device)
        return [] if not mixed else [mixed, "bfloat16_products"] if self.device == "CPU" else [mixed]

    def setting(self, plan: Plan) -> rewrites.Setting:
        return rewrites.Setting.of(plan, self.device, self.ready.feed.spec)

    def plan(self, reach: str | None, precision: str | None) -> Plan:
        """With every rewrite that is allowed and fits."""
        plan, asked = replace(self.base, xla_reach=reach, precision=precision), self.config.rewrites
        # An eager run is for debugging the model as it is written.
        if not asked and not (asked is None and self.config.measure and not plan.run_eagerly):
            return plan
        fitting = rewrites.fitting(self.session.model, self.setting(plan))
        return replace(plan, rewrites=tuple(name for name in fitting if not isinstance(asked, list) or name in asked))

    @property
    def rewrites_are_open(self) -> bool:
        return self.config.rewrites is None and self.config.measure

    def every(self) -> list[Plan]:
        plans = [self.plan(*pair) for pair in itertools.product(self.reaches, self.precisions)]
        plain = [replace(plan, rewrites=()) for plan in plans] if self.rewrites_are_open else []
        return list(dict.fromkeys(plans + plain))

    def ruled_out(self, plan: Plan) -> str | None:
        """Why a plan is not worth compiling. A plan that the user pinned is tried whatever we expect of it."""
        if obstacle := self.session.obstacle(plan, self.ready.feed):
            return obstacle.split(". ")[0]
        free, cpu = len(self.reaches) > 1, self.device == "CPU"
        if free and plan.jit_compile and None in self.reaches:
            if not has_steady_shapes(self.ready.feed.spec):
                return "XLA would compile anew for each shape of the data"
            layers = private.layers_of(self.session.model) if plan.model_in_xla else []
            if unfit := [one.name for one in layers if not (one.supports_jit or isinstance(one, keras.layers.RNN))]:
                return f"layer {unfit[0]} does not support XLA"
        if free and cpu and plan.xla_reach == "block" and self.session.state.built.convolves:
            return "inside an XLA loop, CPU convolutions run without their fast kernels"
        return None

    def as_unmeasured(self, plan: Plan) -> Plan:
        """The rewrites were tuned on a CPU, so elsewhere they have to win a race first."""
        return replace(plan, rewrites=()) if self.rewrites_are_open and self.device != "CPU" else plan

    def first_round(self) -> list[Plan]:
        """The guess, then one plan for each reach and precision."""
        plans = [self.as_unmeasured(self.plan(*pair)) for pair in itertools.product(self.reaches, self.precisions)]
        possible = [plan for plan in plans if not self.ruled_out(plan)]
        kept = [plan for plan in possible if not self._is_second_best(plan, possible)]
        guess = self._guessed_reaches()
        return sorted(kept, key=lambda plan: (guess.index(plan.xla_reach), self.precisions.index(plan.precision)))

    def _is_second_best(self, plan: Plan, possible: list[Plan]) -> bool:
        """A close relative is nearly always faster, so only `trainer tune` tries this one."""
        if plan.xla_reach == "step" and self.device == "CPU":
            # XLA's convolutions are slower than oneDNN's.
            convolutional = self.session.state.built.convolution_share > 0.5 and None in self.reaches
            if convolutional or replace(plan, xla_reach="block") in possible:
                return True
        return plan.precision == "mixed_bfloat16" and replace(plan, precision="bfloat16_products") in possible

    def variations(self, plan: Plan) -> list[Plan]:
        """The leader less its rewrites, and less each of them. Off the CPU: with all that fit, and with each."""
        if not self.rewrites_are_open:
            return []
        if self.device == "CPU":
            choices = [(), *(tuple(other for other in plan.rewrites if other != name) for name in plan.rewrites)]
        else:
            fitting = self.plan(plan.xla_reach, plan.precision).rewrites
            choices = [fitting, *((name,) for name in fitting)]
        found = [replace(plan, rewrites=names) for names in choices]
        return [one for one in dict.fromkeys(found) if one != plan and not self.ruled_out(one)]

    def _guessed_reaches(self) -> list[str | None]:
        model, state = self.session.model, self.session.state
        recurrent = any(isinstance(layer, keras.layers.RNN) for layer in private.layers_of(model))
        order: list[str | None] = [None, "update", "block", "step"]
        if self._xla_pays() and not state.own_step:
            if self._has_cudnn_layers or (recurrent and self.device == "CPU"):
                order = ["update", "block", "step", None]
            elif self.device != "CPU":
                order = ["step", "block", "update", None]
            elif not state.built.convolves:
                order = ["block", "step", "update", None]
        elif self.device == "CPU" and model.jit_compile and not state.built.convolves:
            # Keras never picks XLA on a CPU, so the user did.
            order = ["block", "step", "update", None]
        return [*order, "clusters"]

    def _xla_pays(self) -> bool:
        feed, weights = self.ready.feed, len(self.session.model.trainable_weights)
        costs = CPU_COSTS if self.device == "CPU" else GPU_COSTS
        # Accelerators work side by side, where virtual CPU devices share their cores.
        rows = feed.batch_rows / (1 if self.device == "CPU" else self.session.devices.replicas)
        step = self.session.state.built.flops_per_example * rows / costs.flops_per_second
        step += weights * costs.step_seconds_per_weight
        compiling = (1 + self.ready.later_compiles) * (costs.xla_seconds + weights * costs.xla_seconds_per_weight)
        return self.steps * step * costs.xla_saving > compiling
