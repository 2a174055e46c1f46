"""The plan for a run: pinned, remembered, guessed or measured."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

from trainer.aliases import Record
from trainer.compilation.plan import Plan
from trainer.compilation.space import PlanSpace
from trainer.config.schema import Config
from trainer.engine import identity
from trainer.engine.prepared import Prepared
from trainer.tuning import cache
from trainer.tuning.race import Race, Trial, Verdict


@dataclass
class Choice:
    """The plan that a run takes, and how it came to."""

    plan: Plan
    how: str  # pinned, resumed, remembered, guessed or measured
    trials: list[Trial] = field(default_factory=list)
    seconds: float = 0.0
    asked: str = ""  # a digest of what the choice depends on in the config

    def record(self) -> Record:
        trials = [trial.record() | {"plan": trial.label} for trial in self.trials]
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
    resumed: Record | None = None,
    may_write: bool = True,
    stopped: Callable[[], bool] = lambda: False,
) -> Choice:
    began = time.monotonic()
    space, devices = ready.plans(config.compile), ready.session.devices
    asked = identity.digest([asdict(config.compile), devices.labels])
    if resumed and resumed["asked"] == asked and (plan := space.recognised(resumed["plan"])):
        choice = Choice(plan, "resumed")
    else:
        choice = _choose_anew(config, ready, space, may_write or bool(config.compile.cache_dir), stopped)
    return replace(choice, seconds=time.monotonic() - began, asked=asked)


def _choose_anew(
    config: Config, ready: Prepared, space: PlanSpace, may_write: bool, stopped: Callable[[], bool]
) -> Choice:
    session, guess = ready.session, space.guess()
    if len(space.every()) == 1:
        return Choice(guess, "pinned")
    name = cache.key(config, ready)
    if not config.deterministic:
        known = session.devices.from_chief(session.decisions.get(name) or cache.read(config, name))
        if plan := space.recognised(known):
            # The model's code may have changed where its structure has not, so a plan new to this process is tried.
            race = Race(ready, stopped)
            if name in session.decisions or _runs(race, plan):
                session.decisions[name] = known
                return Choice(plan, "remembered")
    race = Race(ready, stopped)
    with race.leaving_no_trace():
        winner, measured = _search(race, space, timed=not config.deterministic)
    session.keep_only(winner.plan)
    if not (config.deterministic or stopped()):
        session.decisions[name] = winner.plan.measured()
        if measured and may_write and session.devices.is_chief:
            cache.write(config, name, winner.plan.measured())
    winner.judge(Verdict.CHOSEN)
    return Choice(winner.plan, "measured" if measured else "guessed", list(race.trials.values()))


def likely_plan(config: Config, ready: Prepared) -> tuple[Plan, str]:
    """The plan that a run would start from, without compiling any."""
    space = ready.plans(config.compile)
    if len(every := space.every()) == 1:
        return every[0], "pinned"
    if plan := space.recognised(cache.read(config, cache.key(config, ready))):
        return plan, "remembered"
    return space.guess(), "guessed"


def _runs(race: Race, plan: Plan) -> bool:
    if not plan.model_in_xla:
        return True
    with race.leaving_no_trace():
        return race.enter(plan, timed=False).is_running


def _search(race: Race, space: PlanSpace, timed: bool) -> tuple[Trial, bool]:
    """The winner, and whether it had rivals."""
    first_round, fallbacks = space.first_round(), space.fallbacks()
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
        if leader.is_running:
            return leader, True
        # A plan that was dropped for trailing a wrong one gets its chance back.
        for trial in race.trials.values():
            if trial.verdict is Verdict.DROPPED:
                trial.judge(Verdict.RUNNING)


def _enter_until_one_runs(race: Race, plans: list[Plan], timed: bool) -> None:
    for plan in plans:
        if not race.running and plan not in race.trials:
            race.enter(plan, timed)
    race.leader()  # raises if none runs
