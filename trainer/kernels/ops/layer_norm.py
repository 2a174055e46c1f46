"""Layer normalisation over the last axis. Without `centred`, it is RMS normalisation."""

import math

import numpy as np

from trainer.kernels.base.native import Arguments, Pointer, address, inline, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.threads import in_parallel, task_count
from trainer.kernels.base.vectors import (
    LANES,
    Vector,
    add_all,
    add_to,
    clear,
    copy,
    first,
    load,
    splat,
    store,
    total,
    where,
)

ROWS_IN_A_SUM = 256  # in float32, a longer sum loses digits


@inline
def _tasks(a: Arguments) -> int:
    return task_count(4 * a.rows * a.c, a.threads)


@inline
def _centred(x: Pointer, mean: float, count: int) -> Vector:
    return load(x) - mean if count >= LANES else where(first(count), load(x, count) - mean, 0.0)


@jit
def _normalize(a: Arguments, task: int, _: int) -> None:
    start, stop = share(a.rows, task, _tasks(a))
    for row in range(start, stop):
        x, sums, squares = a.x + row * a.c, splat(0.0), splat(0.0)
        for i in range(0, a.c if a.centred else 0, LANES):
            sums += load(x + i, a.c - i)
        mean = total(sums) / np.float32(a.c)
        for i in range(0, a.c, LANES):
            centred = _centred(x + i, mean, a.c - i)
            squares += centred * centred
        inverse = np.float32(1) / math.sqrt(total(squares) / np.float32(a.c) + a.epsilon[0])
        a.mean[row], a.inverse[row] = mean, inverse
        for i in range(0, a.c, LANES):
            y = (load(x + i, a.c - i) - mean) * inverse * load(a.gamma + i, a.c - i)
            store(a.y + row * a.c + i, y + load(a.beta + i, a.c - i) if address(a.beta) else y, a.c - i)


@op("x[rows c] gamma[c] beta[c]? epsilon[] -> y[rows c] mean[rows] inverse[rows]", "centred")
def layer_norm(a: Arguments) -> None:
    in_parallel(_normalize, _tasks(a), a.threads, a)


@jit
def _differentiate(a: Arguments, task: int, _: int) -> None:
    start, stop = share(a.rows, task, a.tasks)
    totals = a.sums + task * a.sums_size
    recent = totals + 2 * a.c
    clear(totals, a.sums_size)
    for row in range(start, stop):
        x, grad, mean, inverse = a.x + row * a.c, a.grad + row * a.c, a.mean[row], a.inverse[row]
        sums, products = splat(0.0), splat(0.0)
        for i in range(0, a.c, LANES):
            own, normal = load(grad + i, a.c - i), _centred(x + i, mean, a.c - i) * inverse
            scaled = own * load(a.gamma + i, a.c - i)
            sums, products = sums + scaled, products + scaled * normal
            add_to(recent + i, own * normal, a.c - i)
            add_to(recent + a.c + i, own, a.c - i)
        level, along = total(sums) / a.c if a.centred else 0.0, total(products) / a.c
        for i in range(0, a.c, LANES):
            scaled, normal = (
                load(grad + i, a.c - i) * load(a.gamma + i, a.c - i),
                (load(x + i, a.c - i) - mean) * inverse,
            )
            store(a.x_grad + row * a.c + i, (scaled - level - normal * along) * inverse, a.c - i)
        if (stop - row) % ROWS_IN_A_SUM == 1:
            add_all(totals, recent, 2 * a.c)
            clear(recent, 2 * a.c)


@op(
    "x[rows c] gamma[c] mean[rows] inverse[rows] grad[rows c] -> x_grad[rows c] gamma_grad[c] beta_grad[c]"
    " | sums[tasks sums_size]",
    "centred",
    sizes=lambda a: (_tasks(a), 4 * a.c),
)
def layer_norm_gradient(a: Arguments) -> None:
    in_parallel(_differentiate, a.tasks, a.threads, a)
    for task in range(1, a.tasks):
        add_all(a.sums, a.sums + task * a.sums_size, 2 * a.c)
    copy(a.gamma_grad, a.sums, a.c)
    copy(a.beta_grad, a.sums + a.c, a.c)
