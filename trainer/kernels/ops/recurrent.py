"""The time loop of a simple RNN, a GRU or an LSTM, told apart by their 1, 3 or 4 gates.

The inputs of all steps come already multiplied by their kernel. A task takes some rows through every step, so threads
never wait for each other. A masked step keeps the states as they are. With `pairs`, the kernel comes in pairs of
bfloat16 along the axis that the product sums over, which `depth` counts.
"""

from trainer.kernels.base.bfloat16 import pair_halves
from trainer.kernels.base.functions import sigmoid, tanh
from trainer.kernels.base.native import Arguments, Pointer, address, ceil_div, inline, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.product import ADD, PAIRS, PANEL, STORE, matmul, pack, packed_size
from trainer.kernels.base.threads import in_parallel
from trainer.kernels.base.vectors import LANES, add_all, clear, copy, load, store

SIMPLE, GRU, LSTM = 1, 3, 4
LEAST_ROWS, MOST_ROWS = 4, 48  # of a task


@inline
def _tasks(a: Arguments) -> int:
    busy = max(min(a.threads, a.n // LEAST_ROWS), 1)
    return busy * ceil_div(a.n, busy * MOST_ROWS)


@inline
def _kept_per_step(a: Arguments) -> int:
    """The gates. An LSTM adds its carry from before the step, and a GRU the recurrent part of its candidate."""
    return a.width + (a.units if a.gates > SIMPLE else 0)


@inline
def _fits(a: Arguments, summed: int) -> bool:
    has_depth = a.pairs <= 1 and a.depth == ceil_div(summed, 1 + a.pairs)
    return (a.gates == SIMPLE or a.gates == GRU or a.gates == LSTM) and a.width == a.gates * a.units and has_depth


@inline
def _times_kernel(a: Arguments, y: Pointer, x: Pointer, shape: tuple, mode: int, thread: int) -> None:
    rows, summed, columns = shape
    if a.pairs:
        rounded = a.rounded + thread * MOST_ROWS * a.depth
        for row in range(rows):
            pair_halves(rounded + row * a.depth, x + row * summed, summed, a.depth, 0, a.depth)
        x, mode = rounded, mode + PAIRS
    matmul(y, columns, x, a.depth, 1, a.packed, PANEL, a.depth * PANEL, rows, columns, a.depth, mode)


@inline
def _lstm(x: Pointer, recurrent: Pointer, kept: Pointer, h: Pointer, c: Pointer, units: int, count: int) -> None:
    """This and the next five are for one vector of units."""
    i = sigmoid(load(x, count) + load(recurrent, count))
    f = sigmoid(load(x + units, count) + load(recurrent + units, count))
    g = tanh(load(x + 2 * units, count) + load(recurrent + 2 * units, count))
    o = sigmoid(load(x + 3 * units, count) + load(recurrent + 3 * units, count))
    before = load(c, count)
    for place, value in enumerate((i, f, g, o, before)):
        store(kept + place * units, value, count)
    store(c, f * before + i * g, count)
    store(h, o * tanh(f * before + i * g), count)


@inline
def _lstm_gradient(kept: Pointer, x_grad: Pointer, h_grad: Pointer, c_grad: Pointer, units: int, count: int) -> None:
    i, f, g = load(kept, count), load(kept + units, count), load(kept + 2 * units, count)
    o, before, grad = load(kept + 3 * units, count), load(kept + 4 * units, count), load(h_grad, count)
    squashed = tanh(f * before + i * g)
    carry = load(c_grad, count) + grad * o * (1.0 - squashed * squashed)
    store(x_grad, carry * g * i * (1.0 - i), count)
    store(x_grad + units, carry * before * f * (1.0 - f), count)
    store(x_grad + 2 * units, carry * i * (1.0 - g * g), count)
    store(x_grad + 3 * units, grad * squashed * o * (1.0 - o), count)
    store(c_grad, carry * f, count)
    store(h_grad, 0.0, count)


@inline
def _gru(x: Pointer, recurrent: Pointer, kept: Pointer, h: Pointer, units: int, count: int) -> None:
    update = sigmoid(load(x, count) + load(recurrent, count))
    reset, inner = sigmoid(load(x + units, count) + load(recurrent + units, count)), load(recurrent + 2 * units, count)
    candidate = tanh(load(x + 2 * units, count) + reset * inner)
    for place, value in enumerate((update, reset, candidate, inner)):
        store(kept + place * units, value, count)
    store(h, update * load(h, count) + (1.0 - update) * candidate, count)


@inline
def _gru_gradient(
    kept: Pointer, before: Pointer, x_grad: Pointer, recurrent_grad: Pointer, h_grad: Pointer, units: int, count: int
) -> None:
    update, reset, candidate = load(kept, count), load(kept + units, count), load(kept + 2 * units, count)
    grad = load(h_grad, count)
    of_update = grad * (load(before, count) - candidate) * update * (1.0 - update)
    of_candidate = grad * (1.0 - update) * (1.0 - candidate * candidate)
    of_reset = of_candidate * load(kept + 3 * units, count) * reset * (1.0 - reset)
    for target, last in ((x_grad, of_candidate), (recurrent_grad, of_candidate * reset)):
        store(target, of_update, count)
        store(target + units, of_reset, count)
        store(target + 2 * units, last, count)
    store(h_grad, grad * update, count)


@inline
def _simple(x: Pointer, recurrent: Pointer, kept: Pointer, h: Pointer, count: int) -> None:
    store(kept, tanh(load(x, count) + load(recurrent, count)), count)
    store(h, load(kept, count), count)


@inline
def _simple_gradient(kept: Pointer, x_grad: Pointer, h_grad: Pointer, count: int) -> None:
    store(x_grad, load(h_grad, count) * (1.0 - load(kept, count) * load(kept, count)), count)
    store(h_grad, 0.0, count)


@jit
def _forward(a: Arguments, task: int, thread: int) -> None:
    start, stop = share(a.n, task, _tasks(a))
    units, width, products = a.units, a.width, a.products + thread * MOST_ROWS * a.width
    copy(a.h + start * units, a.first_h + start * units, (stop - start) * units)
    copy(a.c + start * units, a.first_c + start * units, (stop - start) * units)
    for step in range(a.steps):
        for row in range(stop - start if address(a.bias) else 0):
            copy(products + row * width, a.bias, width)
        h, mode = a.h + start * units, ADD if address(a.bias) else STORE
        _times_kernel(a, products, h, (stop - start, units, width), mode, thread)
        for row in range(start, stop):
            at, h, c = row * a.steps + step, a.h + row * units, a.c + row * units
            x, recurrent, kept = a.x + at * width, products + (row - start) * width, a.kept + at * a.kept_size
            copy(a.before + at * units, h, units)
            if address(a.mask) and not a.mask[at]:
                clear(kept, a.kept_size)
            elif a.gates == LSTM:
                for i in range(0, units, LANES):
                    _lstm(x + i, recurrent + i, kept + i, h + i, c + i, units, units - i)
            elif a.gates == GRU:
                for i in range(0, units, LANES):
                    _gru(x + i, recurrent + i, kept + i, h + i, units, units - i)
            else:
                for i in range(0, units, LANES):
                    _simple(x + i, recurrent + i, kept + i, h + i, units - i)
            copy(a.outputs + at * units, h, units)


@op(
    "x[n steps width] kernel[depth width] bias[width]? first_h[n units] first_c[n units] mask[n steps]?:bool"
    " -> outputs[n steps units] h[n units] c[n units] before[n steps units] kept[n steps kept_size]"
    " | packed[packed_size] products[threads rows width] rounded[threads rows depth]",
    "gates pairs",
    lambda a: _fits(a, a.units),
    lambda a: (_kept_per_step(a), packed_size(a.depth, a.width), MOST_ROWS),
)
def recurrence(a: Arguments) -> None:
    """Only an LSTM changes `c`. `before` has each step's `h` from before it."""
    pack(a.packed, a.kernel, a.depth, a.width, a.width, 1)
    in_parallel(_forward, _tasks(a), a.threads, a)


@jit
def _backward(a: Arguments, task: int, thread: int) -> None:
    start, stop = share(a.n, task, _tasks(a))
    units, width, latest = a.units, a.width, a.latest + thread * MOST_ROWS * a.width
    copy(a.h_grad + start * units, a.last_h_grad + start * units, (stop - start) * units)
    copy(a.c_grad + start * units, a.last_c_grad + start * units, (stop - start) * units)
    for step in range(a.steps - 1, -1, -1):
        for row in range(start, stop):
            at, h_grad, c_grad = row * a.steps + step, a.h_grad + row * units, a.c_grad + row * units
            kept, x_grad, own = a.kept + at * a.kept_size, a.x_grad + at * width, latest + (row - start) * width
            if address(a.outputs_grad):
                add_all(h_grad, a.outputs_grad + at * units, units)
            if address(a.mask) and not a.mask[at]:
                clear(own, width)
                clear(x_grad, width)
            elif a.gates == LSTM:
                for i in range(0, units, LANES):
                    _lstm_gradient(kept + i, own + i, h_grad + i, c_grad + i, units, units - i)
            elif a.gates == GRU:
                for i in range(0, units, LANES):
                    _gru_gradient(
                        kept + i, a.before + at * units + i, x_grad + i, own + i, h_grad + i, units, units - i
                    )
            else:
                for i in range(0, units, LANES):
                    _simple_gradient(kept + i, own + i, h_grad + i, units - i)
            copy(a.recurrent_grad + at * width if a.gates == GRU else x_grad, own, width)
        _times_kernel(a, a.h_grad + start * units, latest, (stop - start, width, units), ADD, thread)


@op(
    "kernel[units depth] before[n steps units] kept[n steps kept_size] mask[n steps]?:bool"
    " outputs_grad[n steps units]? last_h_grad[n units] last_c_grad[n units]"
    " -> x_grad[n steps width] recurrent_grad[n steps recurrent_width] h_grad[n units] c_grad[n units]"
    " | packed[packed_size] latest[threads rows width] rounded[threads rows depth]",
    "gates pairs width",
    lambda a: _fits(a, a.width) and a.kept_size == _kept_per_step(a),
    lambda a: (a.width if a.gates == GRU else 0, packed_size(a.depth, a.units), MOST_ROWS),
)
def recurrence_gradient(a: Arguments) -> None:
    """`recurrent_grad` is of the product with `kernel`. It is empty but for a GRU, since it would equal `x_grad`."""
    pack(a.packed, a.kernel, a.depth, a.units, 1, a.depth)
    in_parallel(_backward, _tasks(a), a.threads, a)
