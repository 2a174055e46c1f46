"""When the process that compiles kernels may run. At any priority it slows the steps beside it, by a sixth or more."""

from trainer.devices import hardware
from trainer.kernels import bridge
from trainer.tuning.standings import Standings


class KernelPacing:
    """Gives it what challengers leave of the tuner's budget."""

    def __init__(self, standings: Standings) -> None:
        self._standings, self._seen = standings, bridge.compiling_seconds()

    def before_block(self, passed_now: float) -> None:
        standings, used = self._standings, bridge.compiling_seconds()
        standings.compiling += max(used - self._seen, 0.0) / hardware.cores()
        self._seen = used
        # In a duel it would slow some plans by half, and others hardly at all.
        may_run = standings.awaited or standings.can_afford(standings.compiling, passed_now)
        bridge.pause_compiling(bool(standings.duel) or not may_run)

    def close(self) -> None:
        bridge.pause_compiling(False)
