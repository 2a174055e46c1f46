"""Max pooling with the channels last. Of equal maxima the first gets the gradient, or all share it."""

import numpy as np

from trainer.kernels.base.native import Arguments, Pointer, inline, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.threads import in_parallel, task_count
from trainer.kernels.base.vectors import LANES, Vector, add_to, clear, load, splat, store, where

WINDOW = "taps_h taps_w stride_h stride_w top left ties_share"
LOWEST = float(np.finfo(np.float32).min)


@inline
def _window(output: int, stride: int, padding: int, taps: int, inputs: int) -> tuple[int, int]:
    return max(output * stride - padding, 0), min(output * stride - padding + taps, inputs)


@inline
def _tasks(a: Arguments) -> int:
    return task_count(a.n * a.h * a.w * a.c, a.threads)


@jit
def _pool(a: Arguments, task: int, _: int) -> None:
    start, stop = share(a.n * a.out_h, task, _tasks(a))
    for line in range(start, stop):
        image = a.x + line // a.out_h * a.h * a.w * a.c
        top, bottom = _window(line % a.out_h, a.stride_h, a.top, a.taps_h, a.h)
        for column in range(a.out_w):
            left, right = _window(column, a.stride_w, a.left, a.taps_w, a.w)
            for c in range(0, a.c, LANES):
                best = splat(-np.inf if a.ties_share else LOWEST)  # as in reduce_max, and in max_pool
                for i in range(top, bottom):
                    for j in range(left, right):
                        x = load(image + (i * a.w + j) * a.c + c, a.c - c)
                        best = where(x == x, where(x > best, x, best), x)
                store(a.y + (line * a.out_w + column) * a.c + c, best, a.c - c)


@op("x[n h w c] -> y[n out_h out_w c]", f"out_h out_w {WINDOW}")
def max_pool(a: Arguments) -> None:
    in_parallel(_pool, _tasks(a), a.threads, a)


@inline
def _count_equal(a: Arguments, x: Pointer, best: Vector, window: tuple, lanes: int) -> Vector:
    count, (top, bottom, left, right) = splat(0.0), window
    for i in range(top, bottom):
        for j in range(left, right):
            count += where(load(x + (i * a.w + j) * a.c, lanes) == best, 1.0, 0.0)
    return count


@jit
def _route(a: Arguments, task: int, _: int) -> None:
    start, stop = share(a.n, task, _tasks(a))
    for image in range(start, stop):
        x, x_grad, cleared = a.x + image * a.h * a.w * a.c, a.x_grad + image * a.h * a.w * a.c, 0
        for line in range(a.out_h):
            top, bottom = _window(line, a.stride_h, a.top, a.taps_h, a.h)
            # Just before they are added to, so that the zeros are still in the cache.
            clear(x_grad + cleared * a.w * a.c, (bottom - cleared) * a.w * a.c)
            cleared = max(bottom, cleared)
            for column in range(a.out_w):
                left, right = _window(column, a.stride_w, a.left, a.taps_w, a.w)
                at = ((image * a.out_h + line) * a.out_w + column) * a.c
                for c in range(0, a.c, LANES):
                    best, grad = load(a.y + at + c, a.c - c), load(a.grad + at + c, a.c - c)
                    if a.ties_share:
                        grad = grad / _count_equal(a, x + c, best, (top, bottom, left, right), a.c - c)
                    for i in range(top, bottom):
                        for j in range(left, right):
                            place = (i * a.w + j) * a.c + c
                            is_best = load(x + place, a.c - c) == best
                            add_to(x_grad + place, where(is_best, grad, 0.0), a.c - c)
                            grad = grad if a.ties_share else where(is_best, 0.0, grad)
        clear(x_grad + cleared * a.w * a.c, (a.h - cleared) * a.w * a.c)


@op("x[n h w c] y[n out_h out_w c] grad[n out_h out_w c] -> x_grad[n h w c]", WINDOW)
def max_pool_gradient(a: Arguments) -> None:
    in_parallel(_route, _tasks(a), a.threads, a)
