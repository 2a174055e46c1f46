"""From the `compile` config to the plans that it leaves open."""

import functools
import itertools
import sys
from dataclasses import replace

import keras

from trainer.aliases import Json
from trainer.compilation import guessing, legality, rewrites
from trainer.compilation.legality import Situation
from trainer.compilation.plan import Plan, Precision, Reach, Savings
from trainer.compilation.precision import own_precision
from trainer.config.schema import Compile
from trainer.devices import hardware
from trainer.errors import BadInput
from trainer.kernels import bridge

LARGE_FORWARD_BYTES = 2**30


def wants_kernels(config: Compile, device: str) -> bool:
    """Whether the config asks for our CPU kernels, or leaves them open."""
    is_open = config.kernels is None and config.measure and config.rewrites not in (False, [])
    return device == "CPU" and bool(config.kernels or (is_open and not config.run_eagerly))


def is_large(config: Compile, here: Situation) -> bool:
    """Then one step of the model as it is written would set the run's peak, and cost more than a check."""
    return here.device == "CPU" and config.measure and here.forward_bytes >= LARGE_FORWARD_BYTES


class PlanSpace:
    """The plans that a config allows for one model in one situation. With every choice pinned, there is one."""

    def __init__(self, config: Compile, model: keras.Model, situation: Situation, savings: Savings) -> None:
        self.config, self.situation, self._model = config, situation, model
        self.device = situation.device
        self.base = Plan(
            run_eagerly=bool(config.run_eagerly),
            keep_float32=tuple(config.keep_float32),
            grappler=tuple((name, on) for name, on in vars(config.grappler).items() if on is not None),
            # Left to itself, the tuner takes a graph over a limit that the model might reach.
            loop_limit=config.loop_limit if config.jit_compile or config.xla_reach else None,
            steps_per_execution=config.steps_per_execution,
            savings=savings,
        )
        self._needs_kernels = bool(config.kernels) and self.device == "CPU"
        self.kernels_obstacle = bridge.obstacle() if wants_kernels(config, self.device) else None
        if self._needs_kernels and self.kernels_obstacle:
            raise BadInput(f"compile.kernels=true cannot apply, since {self.kernels_obstacle}. Leave it out.")
        self._reaches = self._open_reaches()
        self._precisions = self._open_precisions()
        self._rewrites_are_open = config.rewrites is None and config.measure and not self._needs_kernels

    def _open_reaches(self) -> list[Reach | None]:
        config = self.config
        if config.run_eagerly or config.jit_compile is False:
            return [None]
        if config.xla_reach:
            return [Reach(config.xla_reach)]
        if self.device == "TPU":
            return [Reach.STEP]
        if self._needs_kernels:
            return [Reach.UPDATE] if config.jit_compile else [None, *[Reach.UPDATE] * config.measure]
        if config.jit_compile:
            # XLA cannot compile cuDNN, which is likely faster than the loop that it can.
            return [*[Reach.UPDATE] * self.situation.has_cudnn_layers, Reach.STEP, *[Reach.BLOCK] * config.measure]
        return [None, Reach.UPDATE, Reach.STEP, Reach.BLOCK] if config.measure else [None]

    def _open_precisions(self) -> list[Precision | None]:
        asked = self.config.precision
        if asked == legality.MIXED_ON_GPU:
            return [Precision.FLOAT32 if self.device == "CPU" else self._lower_precisions()[0]]
        if asked == legality.ANY_FAST_PRECISION:
            return [None, *self._lower_precisions()]
        return [Precision(asked) if asked else None]

    def _lower_precisions(self) -> list[Precision]:
        """Without instructions for it, a 16-bit type is many times slower."""
        mixed = hardware.fast_mixed_precision(self.device)
        return [Precision(mixed), *[Precision.BFLOAT16_PRODUCTS] * (self.device == "CPU")] if mixed else []

    def _plan(self, reach: Reach | None, precision: Precision | None, kernels: bool = False) -> Plan:
        """With every rewrite that is allowed and fits."""
        plan = replace(self.base, xla_reach=reach, precision=precision, kernels=kernels or self._needs_kernels)
        asked = self.config.rewrites or self._needs_kernels
        # An eager run is for debugging the model as it is written.
        if not asked and not (self._rewrites_are_open and not plan.run_eagerly):
            return plan
        fitting = rewrites.fitting(self._model, rewrites.Target.of(plan, self.device, self.situation.steady_shapes))
        return _with_rewrites(plan, tuple(name for name in fitting if not isinstance(asked, list) or name in asked))

    @functools.cached_property
    def _with_kernels(self) -> list[Plan]:
        """Where the config leaves that open. They never run unmeasured, since they may have to be compiled first."""
        if self._needs_kernels or self.kernels_obstacle or not wants_kernels(self.config, self.device):
            return []
        reaches = [reach for reach in self._reaches if reach not in (Reach.STEP, Reach.BLOCK)]
        own = own_precision(self._model)
        precisions = [
            one for one in self._precisions if (one or own) in (Precision.FLOAT32, Precision.BFLOAT16_PRODUCTS)
        ]
        plans = (self._plan(*pair, kernels=True) for pair in itertools.product(reaches, precisions))
        return [plan for plan in plans if plan.kernels]

    @functools.cached_property
    def _one_for_each_reach_and_precision(self) -> list[Plan]:
        return [self._plan(*pair) for pair in itertools.product(self._reaches, self._precisions)]

    def every(self) -> list[Plan]:
        plans = self._one_for_each_reach_and_precision
        plain = [replace(plan, rewrites=()) for plan in plans] if self._rewrites_are_open else []
        return list(dict.fromkeys(plans + plain + self._with_kernels))

    def ruled_out(self, plan: Plan) -> str | None:
        """Why a plan is not to be compiled, in a few words."""
        if obstacle := legality.obstacle(plan, self.situation):
            return obstacle.split(". ")[0]
        return legality.drawback(plan, self.situation, [reach for reach in self._reaches if reach != plan.xla_reach])

    def _unmeasured(self, plans: list[Plan]) -> list[Plan]:
        """Those that may run without having won a race. The rewrites were tuned on a CPU, so elsewhere they may not."""
        plain = self._rewrites_are_open and self.device != "CPU"
        plans = [replace(plan, rewrites=()) if plain else plan for plan in plans]
        return [plan for plan in dict.fromkeys(plans) if plan not in self._with_kernels and not self.ruled_out(plan)]

    def first_round(self) -> list[Plan]:
        """The guess, then one plan for each other reach and precision. Raises if none can run."""
        if not (possible := self._unmeasured(self._one_for_each_reach_and_precision)):
            raise BadInput(next(filter(None, (legality.obstacle(plan, self.situation) for plan in self.every()))))
        return guessing.likely_first(possible, self.situation, self._precisions)

    def guess(self) -> Plan:
        return self.first_round()[0]

    def cheapest_to_start(self) -> list[Plan]:
        """Every plan that may run unmeasured, from the one that compiles the least. Raises if none can run."""
        here = self.situation
        # `Model.fit` would compile this model's step with XLA too.
        like_keras = self.guess().xla_reach if here.device != "CPU" else Reach.STEP if here.prefers_xla else None
        plans = self._unmeasured(self.every()) if self.first_round() else []
        return sorted(plans, key=lambda plan: (bool(plan.rewrites), plan.xla_reach != like_keras, plan.complexity))

    def leanest(self) -> list[Plan]:
        """The graphs with rewrites, if the step is large and so should start on one. That with kernels comes first."""
        if not is_large(self.config, self.situation):
            return []
        plans = [*self._with_kernels, *self._one_for_each_reach_and_precision]
        own = [plan for plan in plans if plan.precision == self._precisions[0] and not self.ruled_out(plan)]
        return [plan for plan in own if plan.rewrites and not plan.jit_compile]

    def challengers(self, leader: Plan) -> list[Plan]:
        """In the order in which they are worth trying. A run that can pay for one has proved to be long."""
        possible = self._unmeasured(self._one_for_each_reach_and_precision)
        likely = guessing.likely_first(possible, replace(self.situation, steps=sys.maxsize), self._precisions)
        # A graph has had its turn, as the plan that the run started on.
        likely.sort(key=lambda plan: not plan.jit_compile)
        with_kernels = [plan for plan in self._with_kernels if not self.ruled_out(plan)]
        # Kernels in a plain graph are cheap to try, and most often win. XLA seldom adds to them.
        first = [plan for plan in with_kernels if not plan.jit_compile] or with_kernels[:1]
        return list(dict.fromkeys([*first, *likely, *with_kernels, *self.variations(leader)]))

    def variations(self, plan: Plan) -> list[Plan]:
        """The leader less its rewrites, and less each of them. Off the CPU: with all that fit, and with each."""
        if not self._rewrites_are_open:
            return []
        if self.device == "CPU":
            choices = [(), *(tuple(other for other in plan.rewrites if other != name) for name in plan.rewrites)]
        else:
            fitting = self._plan(plan.xla_reach, plan.precision).rewrites
            choices = [fitting, *((name,) for name in fitting)]
        found = [_with_rewrites(plan, names) for names in dict.fromkeys(choices)]
        return [one for one in found if one != plan and not self.ruled_out(one)]

    def in_lower_precisions(self, leader: Plan) -> list[Plan]:
        """Plans that the config does not allow, to show what mixed precision would gain."""
        reaches = dict.fromkeys([leader.xla_reach, *(one for one in self._reaches if one in (None, Reach.UPDATE))])
        plans = [self._plan(reach, precision) for reach in reaches for precision in self._lower_precisions()]
        plans += [replace(leader, precision=one) for one in self._lower_precisions()[1:] if leader.kernels]
        return [plan for plan in plans if not self.ruled_out(plan)]

    def recognised(self, choices: Json) -> Plan | None:
        """The plan that stored `choices` describe, if it is one that could have been chosen here."""
        try:
            plan = self.base.with_measured(choices)
        except LookupError, TypeError, ValueError:
            return None
        if plan.xla_reach not in self._reaches or plan.precision not in self._precisions or self.ruled_out(plan):
            return None
        whole = self._plan(plan.xla_reach, plan.precision, plan.kernels)
        if plan.kernels != whole.kernels or (plan.kernels and whole not in self.every()):
            return None
        allowed = whole.rewrites
        fits = all(name in allowed for name in plan.rewrites) if self._rewrites_are_open else plan.rewrites == allowed
        return plan if fits else None


def _with_rewrites(plan: Plan, names: tuple[str, ...]) -> Plan:
    return replace(plan, rewrites=names, kernels=plan.kernels and bool(rewrites.kernel_families(names)))
