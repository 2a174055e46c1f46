"""Where tuning stands for one model and config. It is kept with the session, so the next call of `fit` goes on."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field, replace

from trainer.aliases import Record
from trainer.compilation.plan import Plan, Savings
from trainer.tuning.budget import KERNELS_BYTES, MB, XLA_BYTES, Budget
from trainer.tuning.duel import Duel
from trainer.tuning.trials import Trial, Verdict

BUDGET_SHARE = 0.1  # of the time that has passed
MEMORY_SHARE = 0.2  # of the peak without tuning
LARGE = 1500 * 2**20  # a peak below which loading XLA is over that share
XLA_LOADING_BYTES, XLA_BYTES_PER_WEIGHT = 150 * 2**20, 3 * 2**20  # what the first adds to a small model
KERNELS_TRIAL_BYTES = KERNELS_BYTES + 50 * MB  # with the trial's own graph, beside the leader's
TINY_STEP_FLOPS = 1e8  # below which starting each op costs so much that XLA's one program is likely to win
# Shares of a step in our kernels. XLA then has little left to speed up, or next to nothing.
MOSTLY_KERNELS, NEARLY_ALL_KERNELS = 0.6, 0.8
LONG_RUN_SECONDS = 600
LATER_RISE = 0.25  # of a small model's peak by a further plan with XLA, against the first, which also loads XLA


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
    compiling: float = 0.0  # seconds that steps have lost to the compiling of kernels, at most
    opening_seconds: float = 0.0  # of checking and compiling the plan that the run started on
    steps: int = 0
    peaks: list[float] = field(default_factory=list)  # of the process's memory, before any trial and after each
    peak_with_xla: float | None = None  # after the first trial of a plan with XLA
    weights: int = 0  # of the model, which the memory of compiling goes by
    flops: float = 0.0  # of a step
    # Of each plan's steady blocks: the seconds in all, and those in our kernels.
    block_seconds: dict[Plan, float] = field(default_factory=lambda: defaultdict(float))
    kernel_seconds: dict[Plan, float] = field(default_factory=lambda: defaultdict(float))
    budget: Budget | None = None  # where a plan might take too much memory
    is_scarce: bool = False  # the host's memory
    # A plan that a large step would have started on, were its kernels compiled. It gains too much to wait for its turn.
    awaited: Plan | None = None
    fewest_savings: Savings = field(default_factory=Savings)  # with which that may fit, where the first plan did not
    duel: Duel | None = None
    # By whether it is training: the seconds of short batches, or of validation, that the plainest plan has run.
    waited: dict[bool, float] = field(default_factory=lambda: {True: 0.0, False: 0.0})
    refused: set[tuple[Plan, bool]] = field(default_factory=set)  # a leader that cannot take those over
    notes: list[str] = field(default_factory=list)

    def can_afford(self, seconds: float, passed_now: float) -> bool:
        return self.spent + seconds <= BUDGET_SHARE * (self.passed + passed_now)

    def xla_may_go_first(self) -> bool:
        """Before the kernels have shown how much they leave it to gain."""
        return self.flops < TINY_STEP_FLOPS or self._has_room_for_xla()

    def _has_room_for_xla(self) -> bool:
        first_rise = min(XLA_LOADING_BYTES + self.weights * XLA_BYTES_PER_WEIGHT, XLA_BYTES)
        return self.peaks[-1] + first_rise + KERNELS_TRIAL_BYTES <= (1 + MEMORY_SHARE) * self.peaks[0]

    def _is_unpromising(self, plan: Plan, kernel_share: float) -> bool:
        """Whether it needs XLA, for which there is no room, while kernels take this much of the leader's step."""
        leader = self.leader.plan
        is_kernel_bound = (
            self.kernel_seconds[leader] > kernel_share * self.block_seconds[leader] and self.flops >= TINY_STEP_FLOPS
        )
        needs_xla = plan.jit_compile and not plan.precision and self.peak_with_xla is None
        return is_kernel_bound and needs_xla and bool(self.peaks) and not self._has_room_for_xla()

    def puts_off(self, plan: Plan, passed_now: float) -> bool:
        """Until the run is long enough for a small gain to be worth XLA's memory, or to the start of the next."""
        is_early = self.passed + passed_now < LONG_RUN_SECONDS and len(self.peaks) > 1
        return is_early and self._is_unpromising(plan, MOSTLY_KERNELS)

    def has_room_for(self, plan: Plan) -> bool:
        """Whether the peak is likely to stay within its share. TensorFlow never frees all that a plan has taken."""
        rises = [after - before for before, after in itertools.pairwise(self.peaks)]
        if self._is_unpromising(plan, NEARLY_ALL_KERNELS):
            return False
        is_new = not any(one.kernels and one.precision == plan.precision for one in self.trials)
        if not rises or (plan.kernels and not plan.jit_compile and is_new):
            return True  # the likeliest winners
        if self.peaks[0] >= LARGE:
            return self.peaks[-1] + max(*rises, XLA_BYTES * plan.jit_compile) <= (1 + MEMORY_SHARE) * self.peaks[0]
        # XLA may be over the share by itself. It is then tried only where it is likely to win, and so to be needed.
        if not plan.jit_compile or self.peak_with_xla is None:
            return True
        return self.peaks[-1] + LATER_RISE * max(rises) <= (1 + MEMORY_SHARE) * self.peak_with_xla

    def lacks_memory_for(self, plan: Plan) -> str | None:
        """By an estimate. Without a limit of the user's, the host's peak must also stay within its share."""
        if self.budget is None:
            return None
        needed = self.budget.needed(plan)
        is_over_share = (
            self.budget.on_host
            and not self.budget.is_asked_for
            and needed > (1 + MEMORY_SHARE) * self.budget.needed(self.plainest)
        )
        return f"it would need about {needed / MB:,.0f} MB" if needed > self.budget.limit or is_over_share else None

    @property
    def beaten(self) -> list[Plan]:
        decided = [plan for plan, trial in self.trials.items() if not trial.is_running]
        return [plan for plan in dict.fromkeys(self.beaten_before + decided) if plan != self.leader.plan]

    def judged(self) -> list[Trial]:
        """With the leader as the one that was chosen."""
        return [replace(one, verdict=Verdict.CHOSEN) if one is self.leader else one for one in self.trials.values()]

    def record(self) -> Record:
        savings = self.leader.plan.savings.chosen()
        return {
            "how": self.how,
            "plan": self.leader.plan.measured() | ({"savings": savings} if savings else {}),
            "seconds": self.spent,
            "trials": [trial.record() | {"plan": trial.label} for trial in self.judged()],
            "notes": self.notes,
        }
