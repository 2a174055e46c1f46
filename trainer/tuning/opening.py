"""The plan that a run starts on: pinned, resumed, remembered, or else the cheapest to start."""

import time

from trainer.aliases import Record
from trainer.compilation import legality, rewrites
from trainer.compilation.plan import Plan
from trainer.compilation.space import PlanSpace
from trainer.config.schema import Config
from trainer.engine.prepared import Prepared
from trainer.kernels import bridge
from trainer.tuning import cache
from trainer.tuning.checking import Checker
from trainer.tuning.layer_check import check_layers
from trainer.tuning.standings import Standings
from trainer.tuning.trials import Trial


def open_standings(config: Config, ready: Prepared, resumed: Record | None, will_train: bool) -> Standings:
    """`resumed` is the plan in a checkpoint of the same config."""
    space = ready.plans(config.compile)
    cheapest, side_effect = space.cheapest_to_start(), ready.situation.hazards.side_effect
    weights, flops = ready.situation.weights, ready.situation.flops_per_step
    standings = Standings(Trial(cheapest[0]), cheapest[0], "guessed", weights=weights, flops=flops)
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
    _start_on_first_that_runs(ready, candidates, standings, will_train)
    return standings


def _without(candidates: dict[Plan, str], plan: Plan) -> dict[Plan, str]:
    return {other: how for other, how in candidates.items() if other != plan}


def _recall(config: Config, ready: Prepared, space: PlanSpace, standings: Standings) -> Plan | None:
    """Takes over what earlier runs found. Returns their leader, if this run is likely to last until that pays."""
    remembered = cache.read(config, cache.key(config, ready), ready)
    if remembered is None or (leader := space.recognised(remembered.leader)) is None:
        return None
    standings.beaten_before = list(filter(None, map(space.recognised, remembered.beaten)))
    standings.favourite, standings.pays_after = leader, remembered.pays_after
    waits = leader.kernels and not bridge.library().has(rewrites.kernel_families(leader.rewrites))
    return None if ready.session.devices.all_reduce_max(waits) or not remembered.pays(ready.situation.steps) else leader


def _start_on_first_that_runs(
    ready: Prepared, candidates: dict[Plan, str], standings: Standings, will_train: bool
) -> None:
    errors: list[Exception] = []
    for plan, how in candidates.items():
        trial = standings.trials[plan] = Trial(plan)
        began = time.monotonic()
        with trial.out_on_error(errors):
            standings.notes += left_as_written(check_layers(ready, plan)) if will_train else []
            # Only XLA can refuse a step once it is traced, by when a stream has lost a batch.
            if plan.jit_compile and len(candidates) > 1 and will_train:
                Checker(ready).results(plan)
                trial.compile_seconds = time.monotonic() - began
        standings.opening_seconds += time.monotonic() - began
        if trial.is_running:
            standings.leader, standings.how = trial, how
            if standings.closed or not standings.trials.get(standings.plainest, trial).is_running:
                standings.plainest = plan
            return
    raise errors[0]


def left_as_written(reasons: list[str]) -> list[str]:
    more = f", and so are {len(reasons) - 1} more" if len(reasons) > 1 else ""
    return [f"The rewrite {reasons[0]}{more}. Such layers run as they are written."] if reasons else []


def likely_plan(config: Config, ready: Prepared) -> tuple[Plan, str]:
    """The plan that a long run would settle on, as far as that is known without compiling any."""
    space = ready.plans(config.compile)
    if len(every := space.every()) == 1:
        return every[0], "pinned"
    remembered = cache.read(config, cache.key(config, ready), ready)
    if remembered and (plan := space.recognised(remembered.leader)):
        return plan, "remembered"
    return space.cheapest_to_start()[0] if ready.situation.hazards.side_effect else space.guess(), "guessed"
