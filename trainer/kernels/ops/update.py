"""From gradients to weights: an embedding's gradient, the sum that tells whether one is finite, and optimizers."""

from trainer.kernels.base.native import Arguments, inline, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.threads import in_parallel, share_of_vectors, task_count
from trainer.kernels.base.vectors import LANES, Vector, add_all, clear, load, splat, sqrt, store, total


@inline
def _decayed(a: Arguments, i: int, left: int) -> Vector:
    """An optimizer's last scalar is the decay times the rate. Without decay, an infinite weight must not become NaN."""
    weight, decay = load(a.weight + i, left), a.scalars[a.count - 1]
    return weight - weight * decay if decay else weight


@jit
def _adam(shared: tuple, task: int, _: int) -> None:
    a, tasks = shared
    start, stop = share_of_vectors(a.size, task, tasks)
    rate, mean_share, square_share = splat(a.scalars[0]), splat(a.scalars[1]), splat(a.scalars[2])
    epsilon = splat(a.scalars[3])
    for i in range(start, stop, LANES):
        left = stop - i
        grad, mean, square = load(a.grad + i, left), load(a.mean + i, left), load(a.square + i, left)
        mean, square = mean + (grad - mean) * mean_share, square + (grad * grad - square) * square_share
        store(a.mean + i, mean, left)
        store(a.square + i, square, left)
        store(a.weight + i, _decayed(a, i, left) - mean * rate / (sqrt(square) + epsilon), left)


@op(
    "weight[size]:variable mean[size]:variable square[size]:variable grad[size] scalars[count] ->",
    requires=lambda a: a.count == 5,
)
def adam(a: Arguments) -> None:
    """The scalars: the rate with its correction of the bias, 1 - each beta, epsilon, and the decay."""
    tasks = task_count(7 * a.size, a.threads)
    in_parallel(_adam, tasks, a.threads, (a, tasks))


@jit
def _rmsprop(shared: tuple, task: int, _: int) -> None:
    a, tasks = shared
    start, stop = share_of_vectors(a.size, task, tasks)
    rate, rho, new_share, epsilon = splat(a.scalars[0]), splat(a.scalars[1]), splat(a.scalars[2]), splat(a.scalars[3])
    for i in range(start, stop, LANES):
        grad, left = load(a.grad + i, stop - i), stop - i
        square = rho * load(a.square + i, left) + new_share * (grad * grad)
        store(a.square + i, square, left)
        store(a.weight + i, _decayed(a, i, left) - rate * grad / sqrt(square + epsilon), left)


@op("weight[size]:variable square[size]:variable grad[size] scalars[count] ->", requires=lambda a: a.count == 5)
def rmsprop(a: Arguments) -> None:
    """The scalars: the rate, rho, 1 - rho, epsilon, and the decay."""
    tasks = task_count(5 * a.size, a.threads)
    in_parallel(_rmsprop, tasks, a.threads, (a, tasks))


@jit
def _momentum(shared: tuple, task: int, _: int) -> None:
    a, tasks = shared
    start, stop = share_of_vectors(a.size, task, tasks)
    rate, kept, is_nesterov = splat(a.scalars[0]), splat(a.scalars[1]), a.scalars[2] != 0
    for i in range(start, stop, LANES):
        descent, left = load(a.grad + i, stop - i) * rate, stop - i
        velocity = load(a.velocity + i, left) * kept - descent
        store(a.velocity + i, velocity, left)
        store(a.weight + i, _decayed(a, i, left) + (velocity * kept - descent if is_nesterov else velocity), left)


@op("weight[size]:variable velocity[size]:variable grad[size] scalars[count] ->", requires=lambda a: a.count == 4)
def momentum(a: Arguments) -> None:
    """SGD with it. The scalars: the rate, the momentum, whether that is Nesterov's, and the decay."""
    tasks = task_count(5 * a.size, a.threads)
    in_parallel(_momentum, tasks, a.threads, (a, tasks))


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
