"""What is found of a plan, and which of several is the better."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from enum import StrEnum

import tensorflow as tf

from trainer.aliases import Record
from trainer.compilation.plan import Plan
from trainer.errors import first_line

ROUNDS, ROUND_SECONDS = 4, 0.08  # plans take turns, so that a noisy moment slows all alike
HOPELESS, CONTENDING = 3.0, 1.4  # times the leader's step
MARGIN = 0.03  # by which a plan must beat a simpler one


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
    """What was found of one plan."""

    plan: Plan
    compile_seconds: float | None = None
    step_ms: float | None = None  # the best round: noise only ever adds time
    deviation: float | None = None
    verdict: Verdict = Verdict.RUNNING
    reason: str = ""
    steps: int = 0  # of real training
    memory_mb: dict[str, int] | None = None  # as estimated, by what it is for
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

    @contextmanager
    def out_on_error(self, errors: list[Exception]) -> Iterator[None]:
        """Whatever a candidate raises, it is out. The error is kept, to be raised should every candidate fail."""
        try:
            yield
        except Exception as error:
            errors.append(error)
            self.step_ms = None
            if isinstance(error, tf.errors.ResourceExhaustedError):
                self.judge(Verdict.OUT_OF_MEMORY)
            else:
                self.judge(Verdict.FAILED, first_line(error)[:120])

    def record(self) -> Record:
        fields = {name: value for name, value in asdict(self).items() if name != "reason"}
        return fields | {"verdict": self.outcome}


def best_of(trials: list[Trial], time: Callable[[Trial], float] = lambda trial: trial.step_ms or 0.0) -> Trial:
    """The simplest plan that is about as fast as any."""
    near = [trial for trial in trials if time(trial) <= (1 + MARGIN) * min(map(time, trials))]
    return min(near, key=lambda trial: (trial.plan.complexity, time(trial)))
