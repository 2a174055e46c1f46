"""A challenger and the leader, taking turns at training real batches until one is seen to be faster."""

from trainer.compilation.plan import Plan
from trainer.tuning.trials import CONTENDING, HOPELESS, ROUND_SECONDS, ROUNDS, Trial, best_of

MAX_RECOMPILES = 3  # of a challenger on a stream whose shapes keep changing
CALL_MS = 5.0  # at most what a call costs beside its steps


class Duel:
    """Is told each block's time, and says whose turn it is. Each one's best turn counts."""

    def __init__(self, leader: Trial, challenger: Trial) -> None:
        self.leader, self.challenger = leader, challenger
        self.winner: Trial | None = None
        self._turns: dict[Plan, list[float]] = {leader.plan: [], challenger.plan: []}
        self._turn, self._steps, self._seconds = challenger, 0, 0.0
        self._has_begun, self._recompiles = False, 0
        self.is_cold = False  # the next step must fetch its memory anew, so its time says nothing

    @property
    def plan(self) -> Plan:
        return self._turn.plan

    @property
    def block_seconds(self) -> float:
        """The challenger starts with one step, since it may be thirty times as slow."""
        return ROUND_SECONDS * 1.25 if self._has_begun and not self.is_cold else 0.0

    def note(self, steps: int, seconds: float, compiled: bool) -> None:
        first, self._has_begun = not self._has_begun, True
        if compiled:
            self._recompiles += self._turn is self.challenger
            self.winner = self.leader if self._recompiles > MAX_RECOMPILES else None
            return
        if self.is_cold:
            self.is_cold = False
            return
        if first and self.leader.step_ms and seconds / steps * 1e3 > 2 * HOPELESS * self.leader.step_ms + CALL_MS:
            self.challenger.step_ms, self.winner = seconds / steps * 1e3, self.leader
            return
        self._steps, self._seconds = self._steps + steps, self._seconds + seconds
        if self._seconds >= ROUND_SECONDS:
            self._end_turn()

    def _end_turn(self) -> None:
        turns = self._turns[self.plan]
        turns.append(self._seconds / self._steps * 1e3)
        self._turn.step_ms, self._steps, self._seconds = min(turns), 0, 0.0
        if self._turn is self.challenger:
            self._turn = self.leader
            return
        self._turn = self.challenger
        faster, slower = sorted(min(times) for times in self._turns.values())
        if len(turns) >= (2 if slower > CONTENDING * faster else ROUNDS):
            self.winner = best_of([self.leader, self.challenger])
