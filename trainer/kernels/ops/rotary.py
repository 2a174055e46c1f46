"""Rotary position embedding: feature `i` of each half of a head is one of a pair that turns by the position's angle."""

from trainer.kernels.base.native import Arguments, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.threads import in_parallel, task_count
from trainer.kernels.base.vectors import LANES, load, store


@jit
def _turn(shared: tuple, task: int, _: int) -> None:
    a, tasks = shared
    (start, stop), half = share(a.n * a.positions * a.heads, task, tasks), a.depth // 2
    for row in range(start, stop):
        angles = row // a.heads % (a.tables * a.positions) * a.depth
        for i in range(0, half, LANES):
            at, cos, sin, left = row * a.depth + i, a.cos + angles + i, a.sin + angles + i, half - i
            low, high = load(a.x + at, left), load(a.x + at + half, left)
            into_low, into_high = 0.0 - load(sin, left), load(sin + half, left)
            if a.transposed:
                into_low, into_high = into_high, into_low
            store(a.y + at, low * load(cos, left) + high * into_low, left)
            store(a.y + at + half, high * load(cos + half, left) + low * into_high, left)


@op(
    "x[n positions heads depth] cos[tables positions depth] sin[tables positions depth] -> y[n positions heads depth]",
    "transposed",
    lambda a: a.depth % 2 == 0 and (a.tables == 1 or a.tables == a.n),
)
def rotate(a: Arguments) -> None:
    """Transposed, it takes the gradient of `y` to that of `x`."""
    tasks = task_count(3 * a.n * a.positions * a.heads * a.depth, a.threads)
    in_parallel(_turn, tasks, a.threads, (a, tasks))
