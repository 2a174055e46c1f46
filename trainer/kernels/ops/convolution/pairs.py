"""Rounds to bfloat16, and pairs the two halves of an axis that a product sums over.

That axis is then half as long, and the convolution's ops run as ever, with `pairs` set.
"""

from trainer.kernels.base.bfloat16 import pair_halves
from trainer.kernels.base.native import Arguments, ceil_div, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.threads import in_parallel, share_of_vectors, task_count


@jit
def _pair_part(shared: tuple, task: int, _: int) -> None:
    a, down, across = shared
    first, end = share(a.rows, task // across, down)
    start, stop = share_of_vectors(a.half, task % across, across)
    for row in range(first, end):
        pair_halves(a.y + row * a.half, a.x + row * a.length, a.length, a.half, start, stop)


@op("x[rows length] -> y[rows half]", "half", lambda a: a.half <= a.length)
def pair(a: Arguments) -> None:
    tasks = task_count(3 * a.rows * a.half, a.threads)
    down = max(min(tasks, a.rows), 1)
    in_parallel(_pair_part, down * ceil_div(tasks, down), a.threads, (a, down, ceil_div(tasks, down)))
