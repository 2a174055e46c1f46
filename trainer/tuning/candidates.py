"""The plans that a config leaves open, the likely ones first."""

import itertools
from dataclasses import replace

import keras

from trainer import private
from trainer.compilation import rewrites
from trainer.compilation.plan import Plan
from trainer.compilation.rewrites.base import has_steady_shapes
from trainer.config.schema import Compile
from trainer.devices import hardware
from trainer.job import Prepared

# Rough figures for a first guess, from two CPU cores. They decide only whether a short run waits for XLA.
FLOPS_PER_SECOND = 2e11
STEP_SECONDS_PER_WEIGHT = 5e-5
XLA_SAVING = 0.45
XLA_SECONDS, XLA_SECONDS_PER_WEIGHT = 0.3, 0.02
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
            return ["step", "block"] if config.measure else ["step"]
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
        if free and cpu and plan.xla_reach == "block" and self.session.state.convolves:
            return "inside an XLA loop, CPU convolutions run without their fast kernels"
        return None

    def first_round(self) -> list[Plan]:
        """The guess, then one plan for each reach and precision."""
        plans = [self.plan(*pair) for pair in itertools.product(self.reaches, self.precisions)]
        possible = [plan for plan in plans if not self.ruled_out(plan)]
        kept = [plan for plan in possible if not self._is_second_best(plan, possible)]
        guess = self._guessed_reaches()
        return sorted(kept, key=lambda plan: (guess.index(plan.xla_reach), self.precisions.index(plan.precision)))

    def _is_second_best(self, plan: Plan, possible: list[Plan]) -> bool:
        """A close relative is nearly always faster, so only `trainer tune` tries this one."""
        if plan.xla_reach == "step" and self.device == "CPU":
            # XLA's convolutions are slower than oneDNN's.
            convolutional = self.session.state.convolution_share > 0.5 and None in self.reaches
            if convolutional or replace(plan, xla_reach="block") in possible:
                return True
        return plan.precision == "mixed_bfloat16" and replace(plan, precision="bfloat16_products") in possible

    def variations(self, plan: Plan) -> list[Plan]:
        """The leader less its rewrites, and less each of them."""
        found = [replace(plan, rewrites=())] if self.rewrites_are_open else []
        if self.rewrites_are_open:
            found += [replace(plan, rewrites=tuple(n for n in plan.rewrites if n != name)) for name in plan.rewrites]
        return [one for one in dict.fromkeys(found) if one != plan and not self.ruled_out(one)]

    def _guessed_reaches(self) -> list[str | None]:
        model, state = self.session.model, self.session.state
        recurrent = any(isinstance(layer, keras.layers.RNN) for layer in private.layers_of(model))
        order: list[str | None] = [None, "update", "block", "step"]
        if self._xla_pays() and not state.own_step:
            if recurrent:
                order = ["update", "block", "step", None]
            elif self.device != "CPU":
                order = ["step", "block", "update", None]
            elif not state.convolves:
                order = ["block", "step", "update", None]
        elif self.device == "CPU" and model.jit_compile and not state.convolves:
            # Keras never picks XLA on a CPU, so the user did.
            order = ["block", "step", "update", None]
        return [*order, "clusters"]

    def _xla_pays(self) -> bool:
        feed, weights = self.ready.feed, len(self.session.model.trainable_weights)
        flops = self.session.state.flops_per_example * feed.batch_rows
        step = flops / FLOPS_PER_SECOND + weights * STEP_SECONDS_PER_WEIGHT
        compiles = 1 + self.ready.later_compiles
        return self.steps * step * XLA_SAVING > compiles * (XLA_SECONDS + weights * XLA_SECONDS_PER_WEIGHT)
