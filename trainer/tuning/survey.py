"""The full race of `trainer tune`: every plan is timed and checked, whatever that costs."""

from trainer.compilation.plan import Plan
from trainer.devices import hardware
from trainer.tuning.candidates import Space
from trainer.tuning.choice import require_possible
from trainer.tuning.race import ROUNDS, Race, Trial

PROCESS_MARGIN = 0.1  # processes cannot take turns, so noise weighs more


def race_all(space: Space) -> tuple[list[Trial], Trial]:
    """The trials, the plain graph first, and the winner among those that the config allows."""
    require_possible(space)
    race = Race(space, stopped=lambda: False)
    allowed = sorted(space.every(), key=lambda plan: (plan != space.base, plan not in space.first_round()))
    with race.leaving_no_trace():
        _enter(race, allowed)
        _enter(race, space.variations(race.leader().plan))
        eligible = list(race.trials.values())
        if space.config.precision is None:
            _enter(race, [plan for plan in _lowered(space, race.leader().plan) if not space.ruled_out(plan)])
        race.rounds()
        for trial in race.running:
            race.check(trial)
    winner = race.winner_among([trial for trial in eligible if trial in race.running])
    for trial in race.running:
        trial.verdict = "" if trial in eligible else "not asked for; compile.precision=auto allows it"
    winner.verdict = "chosen"
    return list(race.trials.values()), winner


def _enter(race: Race, plans: list[Plan]) -> None:
    for plan in (plan for plan in plans if plan not in race.trials):
        if reason := race.space.ruled_out(plan):
            race.trials[plan] = Trial(plan, verdict=f"ruled out: {reason}")
        else:
            race.enter(plan)


def _lowered(space: Space, leader: Plan) -> list[Plan]:
    """What mixed precision would gain."""
    reaches = dict.fromkeys([leader.xla_reach, *(reach for reach in space.reaches if reach in (None, "update"))])
    return [space.plan(reach, precision) for reach in reaches for precision in space.lower_precisions()]


def time_alone(space: Space, choices: dict) -> Trial:
    race = Race(space, stopped=lambda: False)
    with race.leaving_no_trace():
        trial = race.enter(space.base.with_measured(choices))
        if race.running:
            race.rounds(3 * ROUNDS)
            race.check(trial)
    return trial


def process_settings_to_try(space: Space, plan: Plan) -> list[dict]:
    """Values for `compile` keys that TensorFlow reads once per process."""
    found: list[dict] = []
    if space.device == "CPU" and space.config.threads is None and hardware.cores() > 1:
        found.append({"threads": hardware.cores() // 2})
    if plan.jit_compile and space.config.xla_flags is None:
        if space.device == "GPU":
            found.append({"xla_flags": "--xla_gpu_enable_triton_gemm=false"})
        elif "avx512f" in hardware.cpu_features():
            found.append({"xla_flags": "--xla_cpu_prefer_vector_width=512"})
    return found


def best_process(trials: list[Trial]) -> list[str]:
    """The overrides of the fastest, if it clearly beats the first, which has none."""
    timed = [trial for trial in trials if trial.step_ms and not trial.verdict]
    if not timed or timed[0].process:
        return []
    best = min(timed, key=lambda trial: trial.step_ms or 0)
    wins = (best.step_ms or 0) * (1 + PROCESS_MARGIN) < (timed[0].step_ms or 0)
    for trial in timed:
        trial.verdict = "in a process of its own" + (": better" if wins and trial is best else "")
    return best.process if wins else []
