"""Where tuning stands for one model and config. It is kept with the session, so the next call of `fit` goes on."""

from dataclasses import dataclass, field, replace

from trainer.aliases import Record
from trainer.compilation.plan import Plan
from trainer.tuning.duel import Duel
from trainer.tuning.trials import Trial, Verdict

BUDGET_SHARE = 0.1  # of the time that has passed
MEMORY_SHARE = 0.2  # of the peak without tuning
# Of the peak by a further plan with XLA, against the first, which also loads XLA. For a small model that is most of it.
LATER_RISE, SMALL_MODELS_LATER_RISE = 0.75, 0.25


@dataclass
class Standings:
    leader: Trial
    plainest: Plan  # which runs whatever the leader is not compiled for
    how: str  # pinned, resumed, remembered, guessed or measured
    trials: dict[Plan, Trial] = field(default_factory=dict)
    beaten_before: list[Plan] = field(default_factory=list)  # in earlier runs
    favourite: Plan | None = None  # an earlier run's leader, which did not pay to start on
    closed: str | None = None  # why no more plans are tried
    model_changed: bool = False  # so that nothing may be traced anew
    pays_after: float = 0.0
    passed: float = 0.0  # seconds, in earlier calls
    spent: float = 0.0
    opening_seconds: float = 0.0  # of checking and compiling the plan that the run started on
    steps: int = 0
    peaks: list[float] = field(default_factory=list)  # of the process's memory, before any trial and after each
    duel: Duel | None = None
    # By whether it is training: the seconds of short batches, or of validation, that the plainest plan has run.
    waited: dict[bool, float] = field(default_factory=lambda: {True: 0.0, False: 0.0})
    refused: set[tuple[Plan, bool]] = field(default_factory=set)  # a leader that cannot take those over
    notes: list[str] = field(default_factory=list)

    def can_afford(self, seconds: float, passed_now: float) -> bool:
        return self.spent + seconds <= BUDGET_SHARE * (self.passed + passed_now)

    def has_room_for_xla(self) -> bool:
        """TensorFlow never frees what XLA has compiled."""
        if len(self.peaks) < 2:
            return True
        untuned, with_one = self.peaks[:2]
        # Loading XLA alone is over the share for a small model, which could otherwise try nothing.
        is_small = with_one > (1 + MEMORY_SHARE) * untuned
        counts_from, rise = (with_one, SMALL_MODELS_LATER_RISE) if is_small else (untuned, LATER_RISE)
        return self.peaks[-1] + rise * (with_one - untuned) <= (1 + MEMORY_SHARE) * counts_from

    @property
    def beaten(self) -> list[Plan]:
        decided = [plan for plan, trial in self.trials.items() if not trial.is_running]
        return [plan for plan in dict.fromkeys(self.beaten_before + decided) if plan != self.leader.plan]

    def judged(self) -> list[Trial]:
        """With the leader as the one that was chosen."""
        return [replace(one, verdict=Verdict.CHOSEN) if one is self.leader else one for one in self.trials.values()]

    def record(self) -> Record:
        return {
            "how": self.how,
            "plan": self.leader.plan.measured(),
            "seconds": self.spent,
            "trials": [trial.record() | {"plan": trial.label} for trial in self.judged()],
            "notes": self.notes,
        }
