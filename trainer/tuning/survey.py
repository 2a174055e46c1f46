"""The full race of `trainer tune`: every plan is timed and checked, whatever that costs."""

from trainer.compilation import rewrites
from trainer.compilation.plan import Plan
from trainer.compilation.space import PlanSpace
from trainer.config.schema import Compile
from trainer.devices import hardware
from trainer.engine.prepared import Prepared
from trainer.kernels import bridge
from trainer.tuning.budget import Budget
from trainer.tuning.checking import Checker
from trainer.tuning.race import Race
from trainer.tuning.trials import ROUNDS, Trial, Verdict

PROCESS_MARGIN = 0.1  # processes cannot take turns, so noise weighs more


def race_all(space: PlanSpace, ready: Prepared) -> tuple[list[Trial], Trial]:
    """The trials, the plain graph first, and the winner among those that the config allows."""
    config, race = space.config, Race(ready)
    budget = Budget(ready, config.memory_limit_mb)
    first_round = space.first_round()
    _enter(race, space, budget, sorted(space.every(), key=lambda plan: (plan != space.base, plan not in first_round)))
    _enter(race, space, budget, space.variations(race.leader().plan))
    eligible = list(race.trials.values())
    if config.precision is None:
        _enter(race, space, budget, space.in_lower_precisions(race.leader().plan))
    race.rounds()
    for trial in race.running:
        race.check(trial)
    winner = race.winner_among([trial for trial in eligible if trial in race.running])
    for trial in race.running:
        if trial not in eligible:
            trial.judge(Verdict.NOT_ASKED_FOR)
    winner.judge(Verdict.CHOSEN)
    if winner.plan.kernels:  # a run starts on them only if all are compiled that it might use
        bridge.library().wait_for(rewrites.kernels_of(winner.plan))
    return list(race.trials.values()), winner


def _enter(race: Race, space: PlanSpace, budget: Budget, plans: list[Plan]) -> None:
    for plan in (plan for plan in plans if plan not in race.trials):
        if reason := space.ruled_out(plan):
            race.trials[plan] = Trial(plan, verdict=Verdict.RULED_OUT, reason=reason)
            continue
        trial = race.trials[plan] = Trial(plan)
        with trial.out_on_error([]):
            trial.memory_mb = budget.in_megabytes(plan)
            if not budget.fits(plan) and (budget.is_asked_for or not budget.may_just_fit(plan)):
                trial.judge(Verdict.RULED_OUT, "it would not fit in memory")
        if trial.verdict is not Verdict.RULED_OUT:
            race.enter(plan).memory_mb = trial.memory_mb


def time_alone(config: Compile, ready: Prepared, plan: Plan) -> Trial:
    """In a process with settings of its own, which may change what the plan computes."""
    race = Race(ready)
    trial = race.enter(plan)
    if race.running:
        race.rounds(3 * ROUNDS)
        Checker(ready).check(trial, ready.plans(config, plan.savings).cheapest_to_start()[0])
    return trial


def process_settings_to_try(config: Compile, device: str, plan: Plan) -> list[dict]:
    """Values for `compile` keys that TensorFlow reads once per process."""
    found: list[dict] = []
    if device == "CPU" and config.threads is None and hardware.cores() > 1:
        found.append({"threads": hardware.cores() // 2})
    if plan.jit_compile and config.xla_flags is None:
        if device == "GPU":
            found.append({"xla_flags": "--xla_gpu_enable_triton_gemm=false"})
        elif "avx512f" in hardware.cpu_features():
            found.append({"xla_flags": "--xla_cpu_prefer_vector_width=512"})
    return found


def best_process(trials: list[Trial]) -> list[str]:
    """The overrides of the fastest, if it clearly beats the first, which has none."""
    timed = [trial for trial in trials if trial.step_ms and trial.is_running]
    if not timed or timed[0].process:
        return []
    best = min(timed, key=lambda trial: trial.step_ms or 0)
    wins = (best.step_ms or 0) * (1 + PROCESS_MARGIN) < (timed[0].step_ms or 0)
    for trial in timed:
        trial.judge(Verdict.APART, "better" if wins and trial is best else "")
    return best.process if wins else []
