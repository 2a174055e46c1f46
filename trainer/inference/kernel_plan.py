"""Whether one pass over data runs on our CPU kernels."""

from trainer.compilation import rewrites
from trainer.compilation.plan import Plan
from trainer.compilation.space import wants_kernels
from trainer.inference.trained import Trained
from trainer.kernels import bridge


def kernel_plan(trained: Trained) -> Plan | None:
    """A pass is too short to wait for them, so unless they are asked for, they must be compiled already."""
    config, device = trained.config.compile, trained.devices.kind
    if not wants_kernels(config, device) or bridge.obstacle():
        return None
    fitting = rewrites.fitting(trained.model, rewrites.Target(device, kernels=True))
    names = tuple(name for name in fitting if not isinstance(config.rewrites, list) or name in config.rewrites)
    is_open = not (config.jit_compile or config.xla_reach or config.precision or trained.config.deterministic)
    families = rewrites.kernel_families(names)
    is_taken = families and (config.kernels or (is_open and bridge.library().has(families)))
    return Plan(rewrites=names, kernels=True) if is_taken else None
