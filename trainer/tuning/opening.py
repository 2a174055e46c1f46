"""The plan that a run starts on: pinned, resumed, remembered, or else the cheapest to start."""

import functools
import time
from collections.abc import Callable
from contextlib import suppress

import tensorflow as tf

from trainer.aliases import Record
from trainer.compilation import legality, rewrites
from trainer.compilation.plan import Plan, Savings
from trainer.compilation.space import PlanSpace
from trainer.config.schema import Config
from trainer.devices import freed_memory
from trainer.engine.prepared import Prepared
from trainer.kernels import bridge
from trainer.tuning import cache
from trainer.tuning.checking import Checker
from trainer.tuning.fitting import Fitting
from trainer.tuning.layer_check import check_layers
from trainer.tuning.standings import Standings
from trainer.tuning.trials import Trial, Verdict

type Opening = tuple[Standings, dict[Plan, str]]  # with the plans to start on, in order, and how each was come by


def open_standings(config: Config, ready: Prepared, resumed: Record | None, will_train: bool) -> Standings:
    """`resumed` is the plan in a checkpoint of the same config."""
    (fitting, opened), here = _fitting(config, ready, resumed), ready.situation
    # Running out of a GPU's memory in the first real step would lose its batch. Workers could not all step down.
    is_alone = ready.session.devices.workers == 1
    rehearses = fitting.is_tight and here.device != "CPU" and is_alone and not here.hazards.side_effect
    ran_out: list[str] = []
    for savings in fitting.choices(Savings.of(resumed.get("savings", {})) if resumed else None):
        standings, candidates = opened(savings)
        standings.notes += [*fitting.notes, *(f"The device ran out of memory under: {plan}." for plan in ran_out)]
        standings.fewest_savings, first = fitting.tried[0], next(iter(candidates))
        if fitting.is_tight or fitting.is_large:
            standings.budget = fitting.budget
        standings.is_scarce = fitting.is_tight and fitting.budget.is_scarce_for(first)
        freed_memory.set_scarce(standings.is_scarce)
        with suppress(*[tf.errors.ResourceExhaustedError] * rehearses):
            _start_on_first_that_runs(ready, candidates, standings, will_train, rehearses)
            return standings
        ran_out.append(str(first))
        ready.session.keep_only()
    raise MemoryError


def _fitting(config: Config, ready: Prepared, resumed: Record | None) -> tuple[Fitting, Callable[[Savings], Opening]]:
    """With the openings that it goes by, so that a run starts on the very plan that was estimated."""
    opened = functools.cache(functools.partial(_open, config, ready, resumed))
    return Fitting(config.compile, ready, lambda savings: next(iter(opened(savings)[1]))), opened


def _open(config: Config, ready: Prepared, resumed: Record | None, savings: Savings) -> Opening:
    space = ready.plans(config.compile, savings)
    cheapest, side_effect = space.cheapest_to_start(), ready.situation.hazards.side_effect
    lean = [] if side_effect or config.deterministic else space.leanest()
    # Where kernels are asked for, every other plan would have to wait for them as well.
    awaited = next((plan for plan in lean if not config.compile.kernels and _waits_for_kernels(ready, plan)), None)
    cheapest = list(dict.fromkeys(plan for plan in [*lean, *cheapest] if plan != awaited))
    weights, flops = ready.situation.weights, ready.situation.flops_per_step
    standings = Standings(Trial(cheapest[0]), cheapest[0], "guessed", weights=weights, flops=flops, awaited=awaited)
    candidates = dict.fromkeys(cheapest, "guessed")
    if len(space.every()) == 1:
        candidates, standings.closed = {cheapest[0]: "pinned"}, "The plan is pinned."
    elif side_effect:
        candidates = {cheapest[0]: "guessed"}
        standings.closed = f"No other plan is tried, since a trial would repeat or reset {side_effect}."
        standings.notes.append(standings.closed)
    else:
        if config.deterministic:
            candidates = dict.fromkeys(space.first_round(), "guessed") | candidates
            standings.closed = "A deterministic run cannot go by times."
        elif favourite := _recall(config, ready, space, standings):
            candidates = {favourite: "remembered"} | _without(candidates, favourite)
        if plan := space.recognised(resumed):
            candidates = {plan: "resumed"} | _without(candidates, plan)
        if not config.compile.jit_compile and (lost := legality.dropped(cheapest[0].per_step(), ready.situation)):
            standings.notes += [f"The model stays out of XLA, which would lose {lost[0]}."] * config.compile.measure
    if space.kernels_obstacle:
        standings.notes.append(f"Our CPU kernels are not used, since {space.kernels_obstacle}.")
    return standings, candidates


def _without(candidates: dict[Plan, str], plan: Plan) -> dict[Plan, str]:
    return {other: how for other, how in candidates.items() if other != plan}


def _recall(config: Config, ready: Prepared, space: PlanSpace, standings: Standings) -> Plan | None:
    """Takes over what earlier runs found. Returns their leader, if this run is likely to last until that pays."""
    remembered = cache.read(config, cache.key(config, ready), ready)
    if remembered is None or (leader := space.recognised(remembered.leader)) is None:
        return None
    standings.beaten_before = list(filter(None, map(space.recognised, remembered.beaten)))
    standings.favourite, standings.pays_after = leader, remembered.pays_after
    return None if _waits_for_kernels(ready, leader) or not remembered.pays(ready.situation.steps) else leader


def _waits_for_kernels(ready: Prepared, plan: Plan) -> bool:
    waits = plan.kernels and not bridge.library().has(rewrites.kernels_of(plan))
    return bool(ready.session.devices.all_reduce_max(waits))


def _start_on_first_that_runs(
    ready: Prepared, candidates: dict[Plan, str], standings: Standings, will_train: bool, rehearses: bool
) -> None:
    errors: list[Exception] = []
    for plan, how in candidates.items():
        trial = standings.trials[plan] = Trial(plan)
        began = time.monotonic()
        with trial.out_on_error(errors):
            standings.notes += left_as_written(check_layers(ready, plan)) if will_train else []
            # Only XLA can refuse a step once it is traced, by when a stream has lost a batch.
            if will_train and (rehearses or (plan.jit_compile and len(candidates) > 1)):
                Checker(ready).results(plan)
                trial.compile_seconds = time.monotonic() - began
        standings.opening_seconds += time.monotonic() - began
        if trial.is_running:
            standings.leader, standings.how = trial, how
            if standings.closed or not standings.trials.get(standings.plainest, trial).is_running:
                standings.plainest = plan
            return
        if rehearses and trial.verdict is Verdict.OUT_OF_MEMORY:
            raise errors[-1]
    raise errors[0]


def left_as_written(reasons: list[str]) -> list[str]:
    more = f", and so are {len(reasons) - 1} more" if len(reasons) > 1 else ""
    return [f"The rewrite {reasons[0]}{more}. Such layers run as they are written."] if reasons else []


def likely_plan(config: Config, ready: Prepared) -> tuple[Plan, str]:
    """The plan that a long run would settle on, as far as that is known without compiling any."""
    space = plans_that_fit(config, ready)
    if len(every := space.every()) == 1:
        return every[0], "pinned"
    remembered = cache.read(config, cache.key(config, ready), ready)
    if remembered and (plan := space.recognised(remembered.leader)):
        return plan, "remembered"
    if ready.situation.hazards.side_effect:
        return space.cheapest_to_start()[0], "guessed"
    return next(iter(space.leanest()), space.guess()), "guessed"


def plans_that_fit(config: Config, ready: Prepared) -> PlanSpace:
    """With the savings of memory that a run would make."""
    return ready.plans(config.compile, next(_fitting(config, ready, None)[0].choices()))
