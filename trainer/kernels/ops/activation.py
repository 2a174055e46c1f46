"""An activation by itself, and its gradient."""

from trainer.kernels.base.functions import ACTIVATIONS, activate, through_activation
from trainer.kernels.base.native import Arguments, address, ceil_div, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.threads import in_parallel, task_count
from trainer.kernels.base.vectors import LANES, load, store


@jit
def _apply(shared: tuple, task: int, _: int) -> None:
    a, tasks = shared
    first, end = share(ceil_div(a.size, LANES), task, tasks)
    for i in range(first * LANES, end * LANES, LANES):
        x, left = load(a.x + i, a.size - i), a.size - i
        y = (
            through_activation(load(a.grad + i, left), x, a.activation)
            if address(a.grad)
            else activate(x, a.activation)
        )
        store(a.y + i, y, left)


@op("x[size] grad[size]? -> y[size]", "activation", lambda a: a.activation < ACTIVATIONS)
def activation(a: Arguments) -> None:
    """With `grad`, the result is the gradient of `x`."""
    tasks = task_count(3 * a.size, a.threads)
    in_parallel(_apply, tasks, a.threads, (a, tasks))
