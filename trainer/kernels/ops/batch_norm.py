"""Batch and group normalisation, with the residual sum and the activation that follow them.

The rows come in sets, each with moments of its own: one set is a batch, or each is an example. A `group` of
neighbouring channels shares its moments. The threads work on one set at a time.
"""

import math

from trainer.kernels.base.functions import GELU, SILU, activate, through_activation
from trainer.kernels.base.native import Arguments, Pointer, address, ceil_div, inline, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.threads import in_parallel, task_count
from trainer.kernels.base.vectors import LANES, add_to, clear, load, stream, stream_to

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
def _own_floats(a: Arguments, of_set: int, task: int) -> tuple[int, int]:
    size = a.rows * a.c
    start, stop = share(ceil_div(size, a.width), task, _tasks(a))
    return of_set * size + start * a.width, of_set * size + min(stop * a.width, size)


@inline
def _has_groups(a: Arguments) -> bool:
    return a.c > 0 and a.group > 0 and a.c % a.group == 0


@jit
def _average_groups(values: Pointer, channels: int, group: int) -> None:
    for first in range(channels // group if group > 1 else 0):
        own, total = values + first * group, 0.0
        for i in range(group):
            total += own[i]
        for i in range(group):
            own[i] = total / group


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
    def sum_lines(shared: tuple, task: int, _: int) -> None:
        a, of_set = shared
        at, stop = _own_floats(a, of_set, task)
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
    def write_lines(shared: tuple, task: int, _: int) -> None:
        a, of_set = shared
        at, stop = _own_floats(a, of_set, task)
        while at < stop:
            count = min(a.width, stop - at)
            for i in range(0, count, LANES):
                stream_to(a.y + at + i, value(a, at + i, i, count - i), count - i)
            at += a.width

    return write_lines


SUMS = "sums[tasks pair] totals[tasks pair]:float64"


@inline
def _deviation(a: Arguments, at: int, i: int, count: int) -> tuple:
    deviation = stream(a.x + at, count) - load(a.centre + i, count)
    return deviation, deviation * deviation


_sum_deviations = _summing(_deviation)


@jit
def _find_centre(a: Arguments, x: Pointer) -> None:
    """The mean of a few rows. Deviations from it lose no digits to a large mean."""
    samples = min(a.rows, SAMPLES)
    clear(a.centre, a.c)
    for sample in range(samples):
        for i in range(0, a.c, LANES):
            add_to(a.centre + i, load(x + sample * a.rows // samples * a.c + i, a.c - i) / samples, a.c - i)
    for i in range(a.c):
        a.centre[i] = a.centre[i] if math.isfinite(a.centre[i]) else 0.0
    _average_groups(a.centre, a.c, a.group)
    _repeat_along_lines(a.centre, 1, a.c, a.width)


@op(
    f"x[sets rows c] -> mean[sets c] variance[sets c] | centre[width] {SUMS}",
    "group",
    lambda a: _has_groups(a),
    lambda a: (_width(a), _tasks(a), 2 * _width(a)),
)
def moments(a: Arguments) -> None:
    """In one pass."""
    for of_set in range(a.sets):
        _find_centre(a, a.x + of_set * a.rows * a.c)
        in_parallel(_sum_deviations, a.tasks, a.threads, (a, of_set))
        _add_tasks(a.totals, a.tasks, a.c, a.width)
        _average_groups(a.totals, a.c, a.group)
        _average_groups(a.totals + a.width, a.c, a.group)
        for i in range(a.c):
            offset, at = a.totals[i] / a.rows, of_set * a.c + i
            variance = a.totals[a.width + i] / a.rows - offset * offset
            a.mean[at], a.variance[at] = a.centre[i] + offset, 0.0 if variance < 0 else variance


# The rows of `table`, each as long as a line.
MEAN, SCALE, BETA, GRAD_MEAN, GRAD_SLOPE, TABLE_ROWS = range(6)
NORMALIZED = "x[sets rows c] mean[sets c] variance[sets c] gamma[c] beta[c] epsilon[]"


@inline
def _inverse_deviation(a: Arguments, of_set: int, channel: int) -> float:
    return 1 / math.sqrt(a.variance[of_set * a.c + channel] + a.epsilon[0])


@inline
def _fill_table(a: Arguments, of_set: int) -> None:
    for i in range(a.c):
        a.table[MEAN * a.width + i], a.table[BETA * a.width + i] = a.mean[of_set * a.c + i], a.beta[i]
        a.table[SCALE * a.width + i] = a.gamma[i] * _inverse_deviation(a, of_set, i)
    _repeat_along_lines(a.table, GRAD_MEAN, a.c, a.width)


@inline
def _centred_and_normalized(a: Arguments, at: int, i: int, count: int) -> tuple:
    centred = stream(a.x + at, count) - load(a.table + MEAN * a.width + i, count)
    return centred, centred * load(a.table + SCALE * a.width + i, count) + load(a.table + BETA * a.width + i, count)


@inline
def _output(a: Arguments, at: int, i: int, count: int) -> Arguments:
    y = _centred_and_normalized(a, at, i, count)[1]
    return activate(y + stream(a.residual + at, count) if address(a.residual) else y, a.activation)


_write_outputs = _writing(_output)


@op(
    f"{NORMALIZED} residual[sets rows c]? -> y[sets rows c] | table[table_rows width]",
    "activation",
    lambda a: a.c > 0,
    lambda a: (TABLE_ROWS, _width(a)),
)
def batch_norm(a: Arguments) -> None:
    for of_set in range(a.sets):
        _fill_table(a, of_set)
        in_parallel(_write_outputs, _tasks(a), a.threads, (a, of_set))


@inline
def _is_stored(a: Arguments) -> bool:
    """The gradient through a costly activation waits in `y` for the second pass."""
    return SILU <= a.activation <= GELU


@inline
def _weight_terms(a: Arguments, at: int, i: int, count: int) -> tuple:
    centred, normalized = _centred_and_normalized(a, at, i, count)
    grad = through_activation(stream(a.grad + at, count), normalized, a.activation)
    if _is_stored(a):
        stream_to(a.y + at, grad, count)
    return grad, grad * centred


@inline
def _input_gradient(a: Arguments, at: int, i: int, count: int) -> Arguments:
    centred, normalized = _centred_and_normalized(a, at, i, count)
    if _is_stored(a):
        grad = load(a.y + at, count)
    else:
        grad = through_activation(stream(a.grad + at, count), normalized, a.activation)
    grad *= load(a.table + SCALE * a.width + i, count)
    if a.from_batch:
        grad = grad - load(a.table + GRAD_MEAN * a.width + i, count)
        grad = grad - centred * load(a.table + GRAD_SLOPE * a.width + i, count)
    return grad


_sum_weight_terms, _write_input_gradients = _summing(_weight_terms), _writing(_input_gradient)


@op(
    f"{NORMALIZED} grad[sets rows c] -> y[sets rows c] gamma_grad[c] beta_grad[c] | table[table_rows width] {SUMS}",
    "activation group from_batch",
    lambda a: _has_groups(a),
    lambda a: (TABLE_ROWS, _width(a), _tasks(a), 2 * _width(a)),
)
def batch_norm_gradient(a: Arguments) -> None:
    """`grad` is of the activation's output. With `from_batch`, the mean and variance are those of `x`."""
    clear(a.gamma_grad, a.c)
    clear(a.beta_grad, a.c)
    means, slopes = a.table + GRAD_MEAN * a.width, a.table + GRAD_SLOPE * a.width
    for of_set in range(a.sets):
        _fill_table(a, of_set)
        in_parallel(_sum_weight_terms, a.tasks, a.threads, (a, of_set))
        _add_tasks(a.totals, a.tasks, a.c, a.width)
        for i in range(a.c):
            inverse, scale = _inverse_deviation(a, of_set, i), a.table[SCALE * a.width + i]
            along = a.totals[a.width + i] * inverse
            a.beta_grad[i] += a.totals[i]
            a.gamma_grad[i] += along
            means[i], slopes[i] = scale * a.totals[i] / a.rows, scale * along * inverse / a.rows
        _average_groups(means, a.c, a.group)
        _average_groups(slopes, a.c, a.group)
        _repeat_along_lines(means, 2, a.c, a.width)
        in_parallel(_write_input_gradients, a.tasks, a.threads, (a, of_set))
