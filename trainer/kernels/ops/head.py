"""A projection to classes, its softmax cross-entropy and their gradients, with the logits of a few rows at a time.

The logits have a line for each class, so a vector runs along the rows. Each thread has its own range of classes.
With `pairs`, the factors of each product are rounded to bfloat16 a block at a time, so no copy of the kernel exists.
"""

import math
from typing import NamedTuple

import numpy as np

from trainer.kernels.base.bfloat16 import pair_halves
from trainer.kernels.base.functions import exp, tanh
from trainer.kernels.base.native import Arguments, Pointer, address, ceil_div, inline, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.product import ADD, PAIRS, PANEL, STORE, matmul, pack, packed_size
from trainer.kernels.base.threads import in_parallel
from trainer.kernels.base.vectors import LANES, add_all, clear, copy, first, load, splat, store, total, where

CLASSES = 96  # at a time
MOST_CLASSES = 2**24  # which a float32 counts exactly
HIGHEST, SUM, BEST = range(3)  # the lines of a thread's statistics
SCALE, OF_LABEL = SUM, BEST  # and what takes their place in the first thread's, for the backward pass


class Chunk(NamedTuple):
    start: int
    rows: int


@inline
def _chunks(a: Arguments) -> int:
    return max(ceil_div(a.rows, a.most_rows), 1)


def _fits(a: Arguments) -> bool:
    wrong = 0
    for row in range(a.rows):
        wrong += not 0 <= a.labels[row] < a.c
    has_sizes = a.grad_rows == (a.rows if address(a.grad) else 0) and (a.grad_c == 0 or a.grad_c == a.c)
    return wrong == 0 and has_sizes and a.most_rows > 0 and a.pairs <= 1 and 0 < a.c <= MOST_CLASSES


def _sizes(a: Arguments) -> tuple[int, int, int, int, int]:
    rows = ceil_div(a.rows, max(ceil_div(a.rows, max(a.most_rows, 1)), 1))
    # An odd number of panels keeps the lines apart in the cache.
    line = (ceil_div(rows, PANEL) | 1) * PANEL
    packed = max(packed_size(a.depth, rows), packed_size(rows, a.depth))
    return line, packed, packed_size(CLASSES, a.depth), 3, a.pairs * max(CLASSES, line) * max(a.depth, CLASSES)


@inline
def _terms(a: Arguments, count: int) -> int:
    """Of a product that sums over so many."""
    return ceil_div(count, 1 + a.pairs)


@jit
def _for_sums_along(a: Arguments, task: int, matrix: Pointer, rows: int, length: int, step: int) -> Pointer:
    """A factor whose rows are each summed over. It keeps its step, and lasts until the task asks for the next."""
    rounded, half = a.rounded + task * a.rounded_size, _terms(a, length)
    for row in range(rows * a.pairs):
        pair_halves(rounded + row * step, matrix + row * step, length, half, 0, half)
    return rounded if a.pairs else matrix


@jit
def _for_sums_down(a: Arguments, task: int, matrix: Pointer, rows: int, step: int) -> Pointer:
    """The same for a sum over its rows."""
    rounded, half = a.rounded + task * a.rounded_size, _terms(a, rows) * step
    pair_halves(rounded, matrix, rows * step, half, 0, half * a.pairs)
    return rounded if a.pairs else matrix


@inline
def _statistic(a: Arguments, task: int, which: int) -> Pointer:
    return a.statistics + (3 * task + which) * a.line


@jit
def _score(shared: tuple, task: int, _: int) -> None:
    """The logits of a range of classes, and for each row their highest, its class, and the sum of exponentials."""
    a, chunk = shared
    start, stop = share(a.c, task, a.threads)
    highests, sums, bests = _statistic(a, task, HIGHEST), _statistic(a, task, SUM), _statistic(a, task, BEST)
    for i in range(0, chunk.rows, LANES):
        store(highests + i, splat(np.finfo(np.float32).min))
    clear(sums, a.line)
    clear(bests, a.line)
    for low in range(start, stop, CLASSES):
        count, logits = min(CLASSES, stop - low), a.logits + low * a.line
        weights = _for_sums_along(a, task, a.kernel + low * a.depth, count, a.depth, a.depth)
        terms, mode = _terms(a, a.depth), STORE + a.pairs * PAIRS
        matmul(logits, a.line, weights, a.depth, 1, a.packed, PANEL, terms * PANEL, count, chunk.rows, terms, mode)
        for i in range(0, chunk.rows, LANES):
            before, best = load(highests + i), load(bests + i)
            highest, part = before, splat(0.0)
            for k in range(count):
                z = load(logits + k * a.line + i, chunk.rows - i)
                z = z + splat(a.bias[low + k]) if address(a.bias) else z
                z = tanh(z / splat(a.cap[0])) * a.cap[0] if address(a.cap) else z
                store(logits + k * a.line + i, z)
                best, highest = where(z > highest, splat(np.float32(low + k)), best), where(z > highest, z, highest)
            for k in range(count):
                part += exp(load(logits + k * a.line + i) - highest)
            store(sums + i, load(sums + i) * exp(before - highest) + part)
            store(highests + i, highest)
            store(bests + i, best)


@jit
def _join(a: Arguments, chunk: Chunk) -> None:
    """The threads' statistics, as each row's loss."""
    for row in range(chunk.rows):
        winner, whole, at = 0, 0.0, chunk.start + row
        for task in range(a.threads):
            winner = task if _statistic(a, task, HIGHEST)[row] > _statistic(a, winner, HIGHEST)[row] else winner
        highest, labelled = _statistic(a, winner, HIGHEST)[row], a.logits[a.labels[at] * a.line + row]
        for task in range(a.threads):
            whole += _statistic(a, task, SUM)[row] * math.exp(np.float64(_statistic(a, task, HIGHEST)[row]) - highest)
        a.loss[at], a.best[at] = math.log(whole) - (labelled - highest), int(_statistic(a, winner, BEST)[row])
        if address(a.grad):
            through_cap = 1.0 - (labelled / a.cap[0]) * (labelled / a.cap[0]) if address(a.cap) else 1.0
            _statistic(a, 0, HIGHEST)[row], _statistic(a, 0, SCALE)[row] = highest, a.grad[at] / whole
            _statistic(a, 0, OF_LABEL)[row] = a.grad[at] * through_cap


@jit
def _through_softmax(a: Arguments, chunk: Chunk, low: int, count: int) -> None:
    """Turns some classes' logits into their gradients."""
    highests, scales = _statistic(a, 0, HIGHEST), _statistic(a, 0, SCALE)
    for k in range(low, low + count):
        line, sums = a.logits + k * a.line, splat(0.0)
        for i in range(0, chunk.rows, LANES):
            z = load(line + i)
            grad = exp(z - load(highests + i)) * load(scales + i)
            grad = grad * (1.0 - z * z / splat(a.cap[0] * a.cap[0])) if address(a.cap) else grad
            store(line + i, grad)
            sums += where(first(chunk.rows - i), grad, 0.0)
        if a.grad_c:
            a.bias_grad[k] += total(sums)
    for row in range(chunk.rows):
        label, of_label = a.labels[chunk.start + row], _statistic(a, 0, OF_LABEL)[row]
        if low <= label < low + count:
            a.logits[label * a.line + row] -= of_label
            if a.grad_c:
                a.bias_grad[label] -= of_label


@jit
def _differentiate(shared: tuple, task: int, _: int) -> None:
    a, chunk = shared
    (start, stop), rows, depth = share(a.c, task, a.threads), chunk.rows, a.depth
    x_grad, weights = a.x_grads + task * a.line * depth, a.weights + task * a.weights_size
    clear(x_grad, rows * depth)
    for low in range(start, stop, CLASSES):
        count, grads = min(CLASSES, stop - low), a.logits + low * a.line
        _through_softmax(a, chunk, low, count)
        terms, mode = _terms(a, count), ADD + a.pairs * PAIRS
        pack(weights, _for_sums_down(a, task, a.kernel + low * depth, count, depth), terms, depth, depth, 1)
        left = _for_sums_down(a, task, grads, count, a.line)
        matmul(x_grad, depth, left, 1, a.line, weights, PANEL, terms * PANEL, rows, depth, terms, mode)
        if a.grad_c:
            own, left = a.kernel_grad + low * depth, _for_sums_along(a, task, grads, count, rows, a.line)
            terms, mode = _terms(a, rows), (ADD if chunk.start else STORE) + a.pairs * PAIRS
            matmul(own, depth, left, a.line, 1, a.packed, PANEL, terms * PANEL, count, depth, terms, mode)


@op(
    "x[rows depth] kernel[c depth] bias[c]? cap[]? labels[rows]:int64 grad[rows]?"
    " -> loss[rows] best[rows]:int64 x_grad[grad_rows depth] kernel_grad[grad_c depth] bias_grad[grad_c]"
    " | logits[c line] packed[packed_size] weights[threads weights_size]"
    " statistics[threads three line] x_grads[threads line depth] rounded[threads rounded_size]",
    "most_rows grad_rows grad_c pairs",
    _fits,
    _sizes,
)
def head(a: Arguments) -> None:
    """With `grad`, that of the losses, `grad_rows` is the number of rows, and `grad_c` that of classes or else 0."""
    clear(a.bias_grad, a.grad_c)
    if not a.grad_rows:
        clear(a.kernel_grad, a.grad_c * a.depth)
    for number in range(_chunks(a) if a.rows else 0):
        start, stop = share(a.rows, number, _chunks(a))
        chunk, x = Chunk(start, stop - start), a.x + start * a.depth
        along = _for_sums_along(a, 0, x, chunk.rows, a.depth, a.depth)
        pack(a.packed, along, _terms(a, a.depth), chunk.rows, 1, a.depth)
        in_parallel(_score, a.threads, a.threads, (a, chunk))
        _join(a, chunk)
        if address(a.grad):
            pack(a.packed, _for_sums_down(a, 0, x, chunk.rows, a.depth), _terms(a, chunk.rows), a.depth, a.depth, 1)
            in_parallel(_differentiate, a.threads, a.threads, (a, chunk))
            copy(a.x_grad + start * a.depth, a.x_grads, chunk.rows * a.depth)
            for task in range(1, a.threads):
                add_all(a.x_grad + start * a.depth, a.x_grads + task * a.line * a.depth, chunk.rows * a.depth)
