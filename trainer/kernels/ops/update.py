"""From gradients to weights: an embedding's gradient, the sum that tells whether one is finite, and Adam."""

from trainer.kernels.base.native import Arguments, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.threads import in_parallel, share_of_vectors, task_count
from trainer.kernels.base.vectors import LANES, add_all, clear, load, splat, sqrt, store, total


@jit
def _adam(shared: tuple, task: int, _: int) -> None:
    a, tasks = shared
    start, stop = share_of_vectors(a.size, task, tasks)
    rate, mean_share, square_share = splat(a.scalars[0]), splat(a.scalars[1]), splat(a.scalars[2])
    epsilon, decay = splat(a.scalars[3]), a.scalars[4]
    for i in range(start, stop, LANES):
        left = stop - i
        weight, grad = load(a.weight + i, left), load(a.grad + i, left)
        mean, square = load(a.mean + i, left), load(a.square + i, left)
        mean, square = mean + (grad - mean) * mean_share, square + (grad * grad - square) * square_share
        store(a.mean + i, mean, left)
        store(a.square + i, square, left)
        # Without decay, an infinite weight must not become NaN.
        weight = weight - weight * decay if decay else weight
        store(a.weight + i, weight - mean * rate / (sqrt(square) + epsilon), left)


@op(
    "weight[size]:variable mean[size]:variable square[size]:variable grad[size] scalars[count] ->",
    requires=lambda a: a.count == 5,
)
def adam(a: Arguments) -> None:
    """The scalars: the rate with its correction of the bias, 1 - each beta, epsilon, and the decay times the rate."""
    tasks = task_count(7 * a.size, a.threads)
    in_parallel(_adam, tasks, a.threads, (a, tasks))


@jit
def _add_own_rows(shared: tuple, task: int, _: int) -> None:
    a, tasks = shared
    start, stop = share(a.rows, task, tasks)
    clear(a.table + start * a.c, (stop - start) * a.c)
    for i in range(a.n):
        if start <= a.ids[i] < stop:
            add_all(a.table + a.ids[i] * a.c, a.slices + i * a.c, a.c)


def _ids_fit(a: Arguments) -> bool:
    highest = -1
    for i in range(a.n):
        highest = max(highest, a.ids[i])
    return highest < a.rows


@op("slices[n c] ids[n]:int64 -> table[rows c]", "rows", _ids_fit)
def sum_slices(a: Arguments) -> None:
    """As in TensorFlow, a slice with a negative id is left out."""
    tasks = min(task_count((a.n + a.rows) * a.c, a.threads), a.threads)
    in_parallel(_add_own_rows, tasks, a.threads, (a, tasks))


@jit
def _sum_part(a: Arguments, task: int, _: int) -> None:
    start, stop = share_of_vectors(a.size, task, a.tasks)
    even, odd = splat(0.0), splat(0.0)
    for i in range(start, stop, LANES):
        even, odd = odd, even + load(a.x + i, stop - i)  # two sums, so that no addition waits for the one before
    a.parts[task] = total(even + odd)


@op("x[size] -> y[] | parts[tasks]", sizes=lambda a: (task_count(a.size, a.threads),))
def sum_all(a: Arguments) -> None:
    in_parallel(_sum_part, a.tasks, a.threads, a)
    a.y[0] = 0
    for task in range(a.tasks):
        a.y[0] += a.parts[task]
