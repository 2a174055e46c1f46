"""Softmax cross-entropy against class numbers. The backward pass computes the softmax again, so none is stored."""

import math

import numpy as np

from trainer.kernels.base.functions import exp
from trainer.kernels.base.native import Arguments, inline, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.threads import in_parallel, task_count
from trainer.kernels.base.vectors import LANES, first, largest, load, splat, store, stream, total, where

LABELLED = "logits[rows c] labels[rows]:int64"
RUN = 64 * LANES  # of classes that are summed in float32


def _labels_fit(a: Arguments) -> bool:
    wrong = 0
    for row in range(a.rows):
        wrong += not 0 <= a.labels[row] < a.c
    return wrong == 0


@inline
def _tasks(a: Arguments) -> int:
    return task_count(4 * a.rows * a.c, a.threads)


@jit
def _score(a: Arguments, task: int, _: int) -> None:
    start, stop = share(a.rows, task, _tasks(a))
    for row in range(start, stop):
        x, top, whole = a.logits + row * a.c, splat(-np.inf), 0.0
        for i in range(0, a.c, LANES):
            values = stream(x + i, a.c - i)
            top = where(first(a.c - i) & (values > top), values, top)
        highest = largest(top)
        for run in range(0, a.c, RUN):
            sums = splat(0.0)
            for i in range(run, min(run + RUN, a.c), LANES):
                sums += where(first(a.c - i), exp(load(x + i, a.c - i) - highest), 0.0)
            whole += total(sums)
        a.highest[row], a.sums[row], a.loss[row] = highest, whole, math.log(whole) - (x[a.labels[row]] - highest)


@op(f"{LABELLED} -> loss[rows] highest[rows] sums[rows]", requires=_labels_fit)
def cross_entropy(a: Arguments) -> None:
    in_parallel(_score, _tasks(a), a.threads, a)


@jit
def _differentiate(a: Arguments, task: int, _: int) -> None:
    start, stop = share(a.rows, task, _tasks(a))
    for row in range(start, stop):
        x, x_grad = a.logits + row * a.c, a.logits_grad + row * a.c
        highest, scale = splat(a.highest[row]), splat(a.grad[row] / a.sums[row])
        for i in range(0, a.c, LANES):
            store(x_grad + i, exp(stream(x + i, a.c - i) - highest) * scale, a.c - i)
        x_grad[a.labels[row]] -= a.grad[row]


@op(f"{LABELLED} highest[rows] sums[rows] grad[rows] -> logits_grad[rows c]", requires=_labels_fit)
def cross_entropy_gradient(a: Arguments) -> None:
    in_parallel(_differentiate, _tasks(a), a.threads, a)
