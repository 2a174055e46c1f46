"""An activation and the dropout after it, either of which may be missing, their gradient, sums and products."""

from trainer.kernels.base.functions import activate, through_activation
from trainer.kernels.base.native import Arguments, address, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.threads import in_parallel, share_of_vectors, task_count
from trainer.kernels.base.vectors import LANES, load, load_flags, splat, stream, stream_to, where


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


@jit
def _add(shared: tuple, task: int, _: int) -> None:
    a, tasks = shared
    start, stop = share_of_vectors(a.size, task, tasks)
    for i in range(start, stop, LANES):
        y = stream(a.first + i, stop - i) + stream(a.second + i, stop - i)
        stream_to(a.y + i, y + stream(a.third + i, stop - i) if address(a.third) else y, stop - i)


@op("first[size] second[size] third[size]? -> y[size]")
def add(a: Arguments) -> None:
    tasks = task_count(3 * a.size, a.threads)
    in_parallel(_add, tasks, a.threads, (a, tasks))


@jit
def _multiply(shared: tuple, task: int, _: int) -> None:
    a, tasks = shared
    start, stop = share(a.sets * a.rows, task, tasks)
    for row in range(start, stop):
        x, factors, y = a.x + row * a.c, a.factors + row // a.rows * a.c, a.y + row * a.c
        for i in range(0, a.c, LANES):
            stream_to(y + i, stream(x + i, a.c - i) * load(factors + i, a.c - i), a.c - i)


@op("x[sets rows c] factors[sets c] -> y[sets rows c]")
def multiply(a: Arguments) -> None:
    tasks = task_count(3 * a.sets * a.rows * a.c, a.threads)
    in_parallel(_multiply, tasks, a.threads, (a, tasks))
