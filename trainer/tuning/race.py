"""Timing plans against each other on the real model, batch and devices."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from enum import StrEnum

import tensorflow as tf

from trainer.aliases import Record
from trainer.compilation.plan import Plan
from trainer.devices import memory
from trainer.engine.prepared import Prepared
from trainer.engine.program import Program
from trainer.errors import BadInput, first_line
from trainer.tuning.checking import Checker

BUDGET_SHARE = 0.1  # of the expected run
ROUNDS, ROUND_SECONDS = 4, 0.08
HOPELESS, CONTENDING = 3.0, 1.4  # times the leader's step
MARGIN = 0.03  # by which a plan must beat a simpler one
NONE_AGREES = "Every plan that the config allows gives other gradients than the model run eagerly. Use compile=graph."


class Verdict(StrEnum):
    """How a trial ended, in the words that reports use."""

    RUNNING = ""
    CHOSEN = "chosen"
    DROPPED = "dropped"  # for its speed
    WRONG = "out"
    FAILED = "failed"
    OUT_OF_MEMORY = "out of memory"
    RULED_OUT = "ruled out"
    NOT_ASKED_FOR = "not asked for; compile.precision=auto allows it"
    APART = "in a process of its own"


@dataclass(eq=False)
class Trial:
    """What a race found of one plan."""

    plan: Plan
    compile_seconds: float | None = None
    step_ms: float | None = None  # the best round: noise only ever adds time
    deviation: float | None = None
    verdict: Verdict = Verdict.RUNNING
    reason: str = ""
    process: list[str] = field(default_factory=list)  # overrides that needed a process of their own

    @property
    def label(self) -> str:
        return ", ".join([str(self.plan), *self.process])

    @property
    def is_running(self) -> bool:
        return self.verdict is Verdict.RUNNING

    @property
    def outcome(self) -> str:
        return f"{self.verdict}: {self.reason}" if self.reason else self.verdict.value

    def judge(self, verdict: Verdict, reason: str = "") -> None:
        self.verdict, self.reason = verdict, reason

    def record(self) -> Record:
        fields = {name: value for name, value in asdict(self).items() if name != "reason"}
        return fields | {"verdict": self.outcome}


class Race:
    """Compiles, times and checks plans. Every worker runs it, and all decisions rest on figures that they share."""

    def __init__(self, ready: Prepared, stopped: Callable[[], bool]) -> None:
        self.session, self.feed, self._situation = ready.session, ready.feed, ready.situation
        self.trials: dict[Plan, Trial] = {}
        self.first_error: Exception | None = None
        self._checker = Checker(ready)
        self._stopped = stopped
        self._began = time.monotonic()

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        try:
            with self.session.state.preserved():
                yield
        finally:
            self.session.replicas.push()

    def _program(self, plan: Plan) -> Program:
        return self.session.program(plan, self.feed)

    def _step_ms(self, plan: Plan, steps: int) -> float:
        block = self._program(plan).run(*self.feed.rehearsal(steps))
        return self.session.devices.all_reduce_max(block.step_ms)

    def enter(self, plan: Plan, timed: bool = True) -> Trial:
        """Compile a plan, and time a few steps of it unless it proves hopeless."""
        trial = self.trials[plan] = Trial(plan)
        leader = min((other.step_ms or math.inf for other in self.running), default=math.inf)
        try:
            program = self._program(plan)
            first_ms = self._step_ms(plan, 1)
            program.compile_seconds = trial.compile_seconds = program.compile_seconds or first_ms / 1e3
            if timed:
                trial.step_ms = self._step_ms(plan, self.session.accumulation)
                # A call's own cost weighs on a single fast step.
                if trial.step_ms < 1e3 * ROUND_SECONDS / 4:
                    trial.step_ms = min(trial.step_ms, self._step_ms(plan, 4 * self.session.accumulation))
        # Whatever a candidate raises, it is out. If all are, the first error is raised again, with its traceback.
        except Exception as error:
            self.first_error = self.first_error or error
            trial.step_ms = None
            if isinstance(error, tf.errors.ResourceExhaustedError):
                trial.judge(Verdict.OUT_OF_MEMORY)
            else:
                trial.judge(Verdict.FAILED, first_line(error)[:120])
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

    def challenge(self, plan: Plan) -> None:
        """A plan against the leader. The loser is freed, since each compiled plan holds memory."""
        if self.enter(plan).is_running:
            self.rounds()
        leader = self.leader()
        for trial in self.running:
            if trial is not leader:
                trial.judge(Verdict.DROPPED, "no better than the leader")
        self.session.keep_only(leader.plan)

    def can_afford_another(self) -> bool:
        """Within the budget, with time left for the rounds and for checking the winner."""
        step = min(trial.step_ms or math.inf for trial in self.running) / 1e3
        compiles = [trial.compile_seconds or 0.0 for trial in self.running]
        rounds = 2 * ROUNDS * max(ROUND_SECONDS, step)
        # The run would have compiled one plan anyway.
        needed = time.monotonic() - self._began + 1.5 * max(compiles) + rounds
        too_long = needed > BUDGET_SHARE * self._situation.steps * step
        # A race can double what the process holds, and a process that runs out of host memory is killed unasked.
        return not self.session.devices.all_reduce_max(self._stopped() or too_long or not memory.can_double())

    def check(self, trial: Trial) -> None:
        if trial.deviation is None:
            trial.deviation = self._checker.deviation(trial.plan)
            if not self._checker.allows(trial.plan, trial.deviation):
                trial.judge(Verdict.WRONG, "its gradients differ from the reference")

    def leader(self) -> Trial:
        return self.winner_among(self.running)

    def winner_among(self, among: list[Trial]) -> Trial:
        """The simplest plan that would end the run about as soon as any."""

        def seconds(trial: Trial) -> float:
            compiling = (trial.compile_seconds or 0.0) * self._situation.later_compiles
            return compiling + self._situation.steps * (trial.step_ms or 0.0) / 1e3

        if not among:
            raise self.first_error or BadInput(NONE_AGREES)
        near = [trial for trial in among if seconds(trial) <= (1 + MARGIN) * min(map(seconds, among))]
        return min(near, key=lambda trial: (trial.plan.complexity, seconds(trial)))
