"""An activation and the dropout after it, either of which may be missing, and their gradient."""

from trainer.kernels.base.functions import activate, through_activation
from trainer.kernels.base.native import Arguments, address, jit
from trainer.kernels.base.op import op
from trainer.kernels.base.threads import in_parallel, share_of_vectors, task_count
from trainer.kernels.base.vectors import LANES, load_flags, splat, stream, stream_to, where


@jit
def _apply(shared: tuple, task: int, _: int) -> None:
    a, tasks = shared
    (start, stop), scale = share_of_vectors(a.size, task, tasks), splat(a.scale[0])
    for i in range(start, stop, LANES):
        x, left = stream(a.x + i, stop - i), stop - i
        y = (
            through_activation(stream(a.grad + i, left), x, a.activation)
            if address(a.grad)
            else activate(x, a.activation)
        )
        stream_to(a.y + i, where(load_flags(a.kept + i, left), y * scale, 0.0) if address(a.kept) else y, left)


@op("x[size] grad[size]? kept[size]?:bool scale[] -> y[size]", "activation")
def activation(a: Arguments) -> None:
    """With `grad`, the result is the gradient of `x`. `scale` is for the units that are `kept`."""
    tasks = task_count(3 * a.size, a.threads)
    in_parallel(_apply, tasks, a.threads, (a, tasks))
