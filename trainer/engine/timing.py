"""Step times, kept apart from compiling."""

from dataclasses import dataclass, field, replace

import numpy as np

from trainer.engine.program import Block

MAX_SAMPLES = 4096


@dataclass
class Timing:
    """What the blocks so far took."""

    step_ms: list[float] = field(default_factory=list)  # the means of blocks
    block_steps: list[int] = field(default_factory=list)  # and their lengths
    longest_block: int = 0
    steps: int = 0
    examples: int = 0
    seconds: float = 0.0
    compiling_seconds: float = 0.0  # of calls that compiled, with the steps that they also ran
    compiling_steps: int = 0
    laps: dict[str, float] = field(default_factory=dict)

    def add(self, block: Block) -> None:
        self.longest_block = max(self.longest_block, block.steps)
        if block.compiled:
            self.compiling_seconds += block.seconds
            self.compiling_steps += block.steps
        if not block.is_steady:
            return
        if len(self.step_ms) == MAX_SAMPLES:
            vars(self).update(vars(self.thinned(MAX_SAMPLES // 2)))
        self.step_ms.append(block.step_ms)
        self.block_steps.append(block.steps)
        self.steps += block.steps
        self.examples += block.examples
        self.seconds += block.seconds
        self.laps = {name: self.laps.get(name, 0.0) + seconds for name, seconds in block.laps.items()}

    def percentile(self, percent: float) -> float | None:
        """Blocks count by their length, or an epoch's short last batch would weigh as much as all the others."""
        if not self.step_ms:
            return None
        return float(np.percentile(self.step_ms, percent, weights=self.block_steps, method="inverted_cdf"))

    def thinned(self, samples: int) -> Timing:
        """With neighbouring blocks merged, so that a long run's record stays small."""
        starts = range(0, len(self.step_ms), -(-len(self.step_ms) // samples) or 1)
        if len(starts) == len(self.step_ms):
            return self
        steps = np.add.reduceat(self.block_steps, starts)
        means = np.add.reduceat(np.multiply(self.step_ms, self.block_steps), starts) / steps
        return replace(self, step_ms=means.tolist(), block_steps=steps.tolist())

    @property
    def compile_seconds(self) -> float:
        return max(self.compiling_seconds - self.compiling_steps * (self.percentile(50) or 0) / 1e3, 0.0)

    @property
    def examples_per_second(self) -> float | None:
        return self.examples / self.seconds if self.seconds else None
