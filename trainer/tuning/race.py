"""Timing many plans against each other without training, for `trainer tune`."""

import math

from trainer.compilation.plan import Plan
from trainer.engine.prepared import Prepared
from trainer.errors import BadInput
from trainer.tuning.checking import Checker
from trainer.tuning.layer_check import check_layers
from trainer.tuning.trials import CONTENDING, HOPELESS, ROUND_SECONDS, ROUNDS, Trial, Verdict, best_of

NONE_AGREES = "Every plan that the config allows gives other gradients than the plain one. Use compile=graph."


class Race:
    """Compiles, checks and times plans on the first batches. It trains the model, which is thrown away afterwards."""

    def __init__(self, ready: Prepared) -> None:
        self._ready, self.session, self.feed = ready, ready.session, ready.feed
        self.trials: dict[Plan, Trial] = {}
        self._errors: list[Exception] = []
        self._checker = Checker(ready)

    def _step_ms(self, plan: Plan, steps: int) -> float:
        block = self.session.program(plan, self.feed).run(*self.feed.rehearsal(steps))
        return self.session.devices.all_reduce_max(block.step_ms)

    def enter(self, plan: Plan) -> Trial:
        """Compile a plan, and time a few steps of it unless it proves hopeless."""
        trial = self.trials[plan] = Trial(plan)
        leader = min((other.step_ms or math.inf for other in self.running), default=math.inf)
        with trial.out_on_error(self._errors):
            check_layers(self._ready, plan)
            trial.compile_seconds = self._step_ms(plan, 1) / 1e3
            self.session.program(plan, self.feed).step.accumulation.start_at(0)
            trial.step_ms = self._step_ms(plan, self.session.accumulation)
            # A call's own cost weighs on a single fast step.
            if trial.step_ms < 1e3 * ROUND_SECONDS / 4:
                trial.step_ms = min(trial.step_ms, self._step_ms(plan, 4 * self.session.accumulation))
        if trial.step_ms and trial.step_ms > HOPELESS * leader:
            trial.judge(Verdict.DROPPED, "far slower than the leader")
        return trial

    @property
    def running(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.compile_seconds is not None and trial.is_running]

    def rounds(self, count: int = ROUNDS) -> None:
        """In turns, so that a noisy moment slows all alike. Times from before count only to size the turns."""
        times: dict[Plan, list[float]] = {trial.plan: [] for trial in self.running}
        for done in range(count):
            best = min(trial.step_ms or math.inf for trial in self.running)
            for trial in self.running:
                assert trial.step_ms
                if done < 2 or trial.step_ms < CONTENDING * best:
                    updates = max(round(ROUND_SECONDS * 1e3 / trial.step_ms / self.session.accumulation), 1)
                    times[trial.plan].append(self._step_ms(trial.plan, updates * self.session.accumulation))
                    trial.step_ms = min(times[trial.plan])

    def check(self, trial: Trial) -> None:
        """Against the simplest plan that has run."""
        ran = [one.plan for one in self.trials.values() if one.step_ms]
        self._checker.check(trial, min(ran, key=lambda plan: plan.complexity))

    def leader(self) -> Trial:
        return self.winner_among(self.running)

    def winner_among(self, among: list[Trial]) -> Trial:
        """The simplest plan that would end the run about as soon as any."""

        def seconds(trial: Trial) -> float:
            compiling = (trial.compile_seconds or 0.0) * self._ready.situation.later_compiles
            return compiling + self._ready.situation.steps * (trial.step_ms or 0.0) / 1e3

        if not among:
            raise self._errors[0] if self._errors else BadInput(NONE_AGREES)
        return best_of(among, seconds)
