"""Batch normalisation with the residual sum and the activation that follow it."""

import math

from trainer.kernels.base.functions import ACTIVATIONS, activate, through_activation
from trainer.kernels.base.native import Arguments, Pointer, address, ceil_div, inline, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.threads import in_parallel, task_count
from trainer.kernels.base.vectors import LANES, add_to, clear, load, store

LEAST_WIDTH = 128
LINES_IN_FLOAT32 = 128  # that are summed before they go into a float64
SAMPLES = 16


@inline
def _width(a: Arguments) -> int:
    """Narrow rows are taken several to a line, so that vectors are full whatever the number of channels."""
    return a.c if a.c >= LEAST_WIDTH else a.c * LANES * ceil_div(LEAST_WIDTH, max(a.c, 1) * LANES)


@inline
def _tasks(a: Arguments) -> int:
    return task_count(2 * a.rows * a.c, a.threads)


@inline
def _own_floats(a: Arguments, task: int) -> tuple[int, int]:
    start, stop = share(ceil_div(a.rows * a.c, a.width), task, _tasks(a))
    return start * a.width, min(stop * a.width, a.rows * a.c)


@jit
def _repeat_along_lines(table: Pointer, count: int, channels: int, width: int) -> None:
    for row in range(count):
        for i in range(row * width + channels, (row + 1) * width):
            table[i] = table[i - channels]


@jit
def _flush(totals: Pointer, sums: Pointer, count: int, is_first: bool) -> None:
    for i in range(count):
        totals[i] = (0.0 if is_first else totals[i]) + sums[i]
    clear(sums, count)


@jit
def _add_tasks(totals: Pointer, tasks: int, channels: int, width: int) -> None:
    """Leaves each channel's two totals at `channel` and `width + channel`."""
    for task in range(1, tasks):
        for i in range(2 * width):
            totals[i] += totals[2 * width * task + i]
    for i in range(width - 1, channels - 1, -1):
        totals[i - channels] += totals[i]
        totals[width + i - channels] += totals[width + i]


def _summing(terms: Arguments) -> Arguments:
    """A task that sums, for each place in a line, the two vectors that `terms` gives."""

    @jit
    def sum_lines(a: Arguments, task: int, _: int) -> None:
        at, stop = _own_floats(a, task)
        sums, totals, lines = a.sums + task * a.pair, a.totals + task * a.pair, 0
        clear(sums, a.pair)
        while at < stop:
            count = min(a.width, stop - at)
            for i in range(0, count, LANES):
                first, second = terms(a, at + i, i, count - i)
                add_to(sums + i, first, count - i)
                add_to(sums + a.width + i, second, count - i)
            at, lines = at + a.width, lines + 1
            if lines % LINES_IN_FLOAT32 == 0:
                _flush(totals, sums, a.pair, lines == LINES_IN_FLOAT32)
        _flush(totals, sums, a.pair, lines < LINES_IN_FLOAT32)

    return sum_lines


def _writing(value: Arguments) -> Arguments:
    """A task that fills the output `y` with what `value` gives."""

    @jit
    def write_lines(a: Arguments, task: int, _: int) -> None:
        at, stop = _own_floats(a, task)
        while at < stop:
            count = min(a.width, stop - at)
            for i in range(0, count, LANES):
                store(a.y + at + i, value(a, at + i, i, count - i), count - i)
            at += a.width

    return write_lines


SUMS = "sums[tasks pair] totals[tasks pair]:float64"


@inline
def _deviation(a: Arguments, at: int, i: int, count: int) -> tuple:
    deviation = load(a.x + at, count) - load(a.centre + i, count)
    return deviation, deviation * deviation


_sum_deviations = _summing(_deviation)


@op(
    f"x[rows c] -> mean[c] variance[c] | centre[width] {SUMS}",
    requires=lambda a: a.c > 0,
    sizes=lambda a: (_width(a), _tasks(a), 2 * _width(a)),
)
def moments(a: Arguments) -> None:
    """In one pass. It sums deviations from the mean of a few rows, so that a large mean costs no digits."""
    samples = min(a.rows, SAMPLES)
    clear(a.centre, a.c)
    for sample in range(samples):
        for i in range(0, a.c, LANES):
            add_to(a.centre + i, load(a.x + sample * a.rows // samples * a.c + i, a.c - i) / samples, a.c - i)
    for i in range(a.c):
        a.centre[i] = a.centre[i] if math.isfinite(a.centre[i]) else 0.0
    _repeat_along_lines(a.centre, 1, a.c, a.width)
    in_parallel(_sum_deviations, a.tasks, a.threads, a)
    _add_tasks(a.totals, a.tasks, a.c, a.width)
    for i in range(a.c):
        offset = a.totals[i] / a.rows
        variance = a.totals[a.width + i] / a.rows - offset * offset
        a.mean[i], a.variance[i] = a.centre[i] + offset, 0.0 if variance < 0 else variance


# The rows of `table`, each as long as a line.
MEAN, SCALE, BETA, GRAD_MEAN, GRAD_SLOPE, TABLE_ROWS = range(6)
NORMALIZED = "x[rows c] mean[c] variance[c] gamma[c] beta[c] epsilon[]"


@inline
def _inverse_deviation(a: Arguments, channel: int) -> float:
    return 1 / math.sqrt(a.variance[channel] + a.epsilon[0])


@inline
def _fill_table(a: Arguments) -> None:
    for i in range(a.c):
        a.table[MEAN * a.width + i], a.table[BETA * a.width + i] = a.mean[i], a.beta[i]
        a.table[SCALE * a.width + i] = a.gamma[i] * _inverse_deviation(a, i)
    _repeat_along_lines(a.table, GRAD_MEAN, a.c, a.width)


@inline
def _centred_and_normalized(a: Arguments, at: int, i: int, count: int) -> tuple:
    centred = load(a.x + at, count) - load(a.table + MEAN * a.width + i, count)
    return centred, centred * load(a.table + SCALE * a.width + i, count) + load(a.table + BETA * a.width + i, count)


@inline
def _output(a: Arguments, at: int, i: int, count: int) -> Arguments:
    y = _centred_and_normalized(a, at, i, count)[1]
    return activate(y + load(a.residual + at, count) if address(a.residual) else y, a.activation)


_write_outputs = _writing(_output)


@op(
    f"{NORMALIZED} residual[rows c]? -> y[rows c] | table[table_rows width]",
    "activation",
    lambda a: a.c > 0 and a.activation < ACTIVATIONS,
    lambda a: (TABLE_ROWS, _width(a)),
)
def batch_norm(a: Arguments) -> None:
    _fill_table(a)
    in_parallel(_write_outputs, _tasks(a), a.threads, a)


@inline
def _centred_and_grad(a: Arguments, at: int, i: int, count: int) -> tuple:
    centred, normalized = _centred_and_normalized(a, at, i, count)
    return centred, through_activation(load(a.grad + at, count), normalized, a.activation)


@inline
def _weight_terms(a: Arguments, at: int, i: int, count: int) -> tuple:
    centred, grad = _centred_and_grad(a, at, i, count)
    return grad, grad * centred


@inline
def _input_gradient(a: Arguments, at: int, i: int, count: int) -> Arguments:
    centred, grad = _centred_and_grad(a, at, i, count)
    if a.from_batch:
        grad = grad - load(a.table + GRAD_MEAN * a.width + i, count)
        grad = grad - centred * load(a.table + GRAD_SLOPE * a.width + i, count)
    return grad * load(a.table + SCALE * a.width + i, count)


_sum_weight_terms, _write_input_gradients = _summing(_weight_terms), _writing(_input_gradient)


@op(
    f"{NORMALIZED} grad[rows c] -> y[rows c] gamma_grad[c] beta_grad[c] | table[table_rows width] {SUMS}",
    "activation from_batch",
    lambda a: a.c > 0 and a.activation < ACTIVATIONS,
    lambda a: (TABLE_ROWS, _width(a), _tasks(a), 2 * _width(a)),
)
def batch_norm_gradient(a: Arguments) -> None:
    """`grad` is of the activation's output. With `from_batch`, the mean and variance are those of `x`."""
    _fill_table(a)
    in_parallel(_sum_weight_terms, a.tasks, a.threads, a)
    _add_tasks(a.totals, a.tasks, a.c, a.width)
    for i in range(a.c):
        inverse, along = _inverse_deviation(a, i), a.totals[a.width + i]
        a.beta_grad[i], a.gamma_grad[i] = a.totals[i], along * inverse
        a.table[GRAD_MEAN * a.width + i] = a.totals[i] / a.rows
        a.table[GRAD_SLOPE * a.width + i] = along * inverse * inverse / a.rows
    _repeat_along_lines(a.table + GRAD_MEAN * a.width, 2, a.c, a.width)
    in_parallel(_write_input_gradients, a.tasks, a.threads, a)
