"""Which plan is likely the fastest, before any is measured."""

from dataclasses import replace
from typing import NamedTuple

from trainer.compilation.legality import Situation
from trainer.compilation.plan import Plan, Precision, Reach


class Costs(NamedTuple):
    """Rough figures, which decide only whether a short run waits for XLA."""

    flops_per_second: float
    step_seconds_per_weight: float
    xla_saving: float  # as a share of the step
    xla_seconds: float
    xla_seconds_per_weight: float


# The CPU's are from two cores. The GPU's are estimates: its arithmetic is a hundred times as fast, each weight costs
# some twenty launches of a kernel, and XLA spends seconds on trying kernels out.
CPU_COSTS = Costs(2e11, 5e-5, 0.45, 0.3, 0.02)
GPU_COSTS = Costs(2e13, 1.5e-4, 0.5, 2.0, 0.1)


def likely_first(plans: list[Plan], here: Situation, precisions: list[Precision | None]) -> list[Plan]:
    """Without those that a close relative nearly always beats, which only `trainer tune` tries."""
    reaches = [*_likely_reaches(here), Reach.CLUSTERS]
    kept = [plan for plan in plans if not _is_second_best(plan, plans, here)]
    return sorted(kept, key=lambda plan: (reaches.index(plan.xla_reach), precisions.index(plan.precision)))


def _is_second_best(plan: Plan, plans: list[Plan], here: Situation) -> bool:
    if plan.xla_reach is Reach.STEP and here.device == "CPU":
        # XLA's convolutions are slower than oneDNN's.
        convolutional = here.convolution_share > 0.5 and not all(other.jit_compile for other in plans)
        if convolutional or replace(plan, xla_reach=Reach.BLOCK) in plans:
            return True
    return plan.precision is Precision.MIXED_BFLOAT16 and replace(plan, precision=Precision.BFLOAT16_PRODUCTS) in plans


def _likely_reaches(here: Situation) -> list[Reach | None]:
    cpu = here.device == "CPU"
    if _xla_pays(here):
        if here.has_cudnn_layers or (here.recurrent and cpu):
            return [Reach.UPDATE, Reach.BLOCK, Reach.STEP, None]
        if not cpu:
            return [Reach.STEP, Reach.BLOCK, Reach.UPDATE, None]
        whole = not here.convolves
    else:
        # Keras never picks XLA on a CPU, so the user did.
        whole = cpu and here.prefers_xla and not here.convolves
    return [Reach.BLOCK, Reach.STEP, Reach.UPDATE, None] if whole else [None, Reach.UPDATE, Reach.BLOCK, Reach.STEP]


def _xla_pays(here: Situation) -> bool:
    # Accelerators work side by side, where virtual CPU devices share their cores.
    costs, sharing = (CPU_COSTS, 1) if here.device == "CPU" else (GPU_COSTS, here.replicas)
    step = here.flops_per_step / sharing / costs.flops_per_second + here.weights * costs.step_seconds_per_weight
    compiling = (1 + here.later_compiles) * (costs.xla_seconds + here.weights * costs.xla_seconds_per_weight)
    return here.steps * step * costs.xla_saving > compiling
