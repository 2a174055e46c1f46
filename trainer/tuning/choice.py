"""The plan for a run: pinned, remembered, guessed or measured."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from trainer.compilation.plan import Plan
from trainer.config.schema import Config
from trainer.engine import identity
from trainer.errors import BadInput
from trainer.job import Prepared
from trainer.tuning import cache
from trainer.tuning.candidates import Space
from trainer.tuning.race import Race, Trial


@dataclass
class Choice:
    plan: Plan
    how: str  # pinned, resumed, remembered, guessed or measured
    trials: list[Trial] = field(default_factory=list)
    seconds: float = 0.0
    asked: str = ""  # a digest of what the choice depends on in the config

    def record(self) -> dict[str, Any]:
        trials = [asdict(trial) | {"plan": trial.label} for trial in self.trials]
        return {
            "how": self.how,
            "plan": self.plan.measured(),
            "asked": self.asked,
            "seconds": self.seconds,
            "trials": trials,
        }


def choose(
    config: Config,
    ready: Prepared,
    resumed: dict[str, Any] | None = None,
    may_write: bool = True,
    stopped: Callable[[], bool] = lambda: False,
) -> Choice:
    began = time.monotonic()
    space, devices = Space(config.compile, ready), ready.session.devices
    asked = identity.digest([asdict(config.compile), devices.labels])
    if resumed and resumed["asked"] == asked and (plan := _recognised(space, resumed["plan"])):
        choice = Choice(plan, "resumed")
    else:
        choice = _choose_anew(config, space, may_write or bool(config.compile.cache_dir), stopped)
    return replace(choice, seconds=time.monotonic() - began, asked=asked)


def _choose_anew(config: Config, space: Space, may_write: bool, stopped: Callable[[], bool]) -> Choice:
    session = space.session
    require_possible(space)
    if len(every := space.every()) == 1:
        return Choice(every[0], "pinned")
    name = cache.key(config, space)
    if not config.deterministic:
        known = session.devices.from_chief(session.decisions.get(name) or cache.read(config, name))
        if plan := _recognised(space, known):
            # The model's code may have changed where its structure has not, so a plan new to this process is tried.
            race = Race(space, stopped)
            if name in session.decisions or _runs(race, plan):
                session.decisions[name] = known
                return Choice(plan, "remembered")
    race = Race(space, stopped)
    with race.leaving_no_trace():
        winner, measured = _search(race, timed=not config.deterministic)
    session.keep_only(winner.plan)
    if not (config.deterministic or stopped()):
        session.decisions[name] = winner.plan.measured()
        if measured and may_write and session.devices.is_chief:
            cache.write(config, name, winner.plan.measured())
    winner.verdict = "chosen"
    return Choice(winner.plan, "measured" if measured else "guessed", list(race.trials.values()))


def likely_plan(config: Config, space: Space) -> tuple[Plan, str]:
    """The plan that a run would start from, without compiling any."""
    if len(every := space.every()) == 1:
        return every[0], "pinned"
    if plan := _recognised(space, cache.read(config, cache.key(config, space))):
        return plan, "remembered"
    require_possible(space)
    return space.first_round()[0], "guessed"


def require_possible(space: Space) -> None:
    if not space.first_round():
        obstacles = (space.session.obstacle(plan, space.ready.feed) for plan in space.every())
        raise BadInput(next(filter(None, obstacles)))


def _runs(race: Race, plan: Plan) -> bool:
    if not plan.model_in_xla:
        return True
    with race.leaving_no_trace():
        return not race.enter(plan, timed=False).verdict


def _recognised(space: Space, choices: Any) -> Plan | None:
    """The plan that `choices` describe, if it is one that this run could have chosen itself."""
    try:
        plan = space.base.with_measured(choices)
    except (LookupError, TypeError):
        return None
    if plan.xla_reach not in space.reaches or plan.precision not in space.precisions or space.ruled_out(plan):
        return None
    allowed = space.plan(plan.xla_reach, plan.precision).rewrites
    fits = all(name in allowed for name in plan.rewrites) if space.rewrites_are_open else plan.rewrites == allowed
    return plan if fits else None


def _search(race: Race, timed: bool) -> tuple[Trial, bool]:
    """The winner, and whether it had rivals."""
    space = race.space
    first_round = space.first_round()
    # Should every rewritten plan fail, the plain ones remain.
    fallbacks = [
        plan
        for plan in map(space.as_unmeasured, space.every())
        if plan not in first_round and not space.ruled_out(plan)
    ]
    _enter_until_one_runs(race, first_round + fallbacks, timed)
    if not (timed and race.can_afford_another()):
        return race.running[0], False
    for stage in (lambda: first_round, lambda: space.variations(race.leader().plan)):
        for plan in stage():
            if plan not in race.trials and race.can_afford_another():
                race.challenge(plan)
    while True:
        _enter_until_one_runs(race, first_round + fallbacks, timed)
        leader = race.leader()
        if leader.plan.rewrites or leader.plan.jit_compile or leader.plan.precision:
            race.check(leader)
        if not leader.verdict:
            return leader, True
        # A plan that was dropped for trailing a wrong one gets its chance back.
        for trial in race.trials.values():
            trial.verdict = "" if trial.verdict.startswith("dropped") else trial.verdict


def _enter_until_one_runs(race: Race, plans: list[Plan], timed: bool) -> None:
    for plan in plans:
        if not race.running and plan not in race.trials:
            race.enter(plan, timed)
    race.leader()  # raises if none runs
