"""The gradient of the filter. A task sums over a part of the tiles, for the whole filter."""

from trainer.kernels.base.native import Arguments, Pointer, ceil_div, inline, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.product import (
    ADD,
    PANEL,
    add_columns,
    matmul,
)
from trainer.kernels.base.threads import in_parallel, share_of_vectors, task_count
from trainer.kernels.base.vectors import LANES, Vector, add_all, clear, copy, load, store
from trainer.kernels.ops.winograd.tiles import (
    PLANES,
    TILES,
    corner,
    load_four,
    next_corner,
    own_scratch,
    plane_size,
    row_size,
    scratch_size,
    store_four,
    tile_count,
    transform_inputs,
)

SMALL_SUMS = 2**16  # floats
SUM_PLANE = 5  # of a gradient's planes, the one that holds the sum of a tile


@inline
def _from_grads(y0: Vector, y1: Vector) -> tuple:
    return y0, y0 + y1, y0 - y1, 0.0 - y1


@inline
def _to_taps(m0: Vector, m1: Vector, m2: Vector, m3: Vector) -> tuple:
    return m0 + (m1 + m2) * 0.5, (m1 - m2) * 0.5, (m1 + m2) * 0.5 + m3


@jit
def _transform_grads(a: Arguments, planes: Pointer, plane: int, zeros: Pointer, start: int, stop: int) -> None:
    image, y, x = corner(a, start)
    for tile in range(stop - start):
        first, has_right, has_below = (
            a.grad + ((image * a.out_h + y) * a.out_w + x) * a.k,
            x + 1 < a.out_w,
            y + 1 < a.out_h,
        )
        right, below = first + a.k if has_right else zeros, first + a.out_w * a.k if has_below else zeros
        last = below + a.k if has_right and has_below else zeros
        for k in range(0, a.k, LANES):
            target, count = planes + tile * row_size(a.k) + k, a.k - k
            p, q = (
                _from_grads(load(first + k, count), load(right + k, count)),
                _from_grads(load(below + k, count), load(last + k, count)),
            )
            store_four(target, 4 * plane, _from_grads(p[0], q[0]), count)
            store_four(target + plane, 4 * plane, _from_grads(p[1], q[1]), count)
            store_four(target + 2 * plane, 4 * plane, _from_grads(p[2], q[2]), count)
            store_four(target + 3 * plane, 4 * plane, _from_grads(p[3], q[3]), count)
        image, y, x = next_corner(a, image, y, x)


@jit
def _sum_tiles(a: Arguments, part: int, thread: int) -> None:
    """A part's sums are the planes of the filter, and then the bias."""
    first, end = share(tile_count(a), part, a.parts)
    narrow, wide, sums, size = plane_size(a.c), plane_size(a.k), a.sums + part * a.part_size, a.c * a.k
    inputs, grads, zeros = own_scratch(a, thread)
    clear(sums, a.part_size)
    for chunk in range(ceil_div(end - first, TILES)):
        start, stop = first + chunk * TILES, min(first + (chunk + 1) * TILES, end)
        transform_inputs(a, inputs, narrow, zeros, start, stop)
        _transform_grads(a, grads, wide, zeros, start, stop)
        for i in range(PLANES):
            x, grad = inputs + i * narrow, grads + i * wide
            matmul(sums + i * size, a.k, x, 1, row_size(a.c), grad, row_size(a.k), PANEL, a.c, a.k, stop - start, ADD)
        if a.biased:
            add_columns(sums + PLANES * size, grads + SUM_PLANE * wide, stop - start, a.k, row_size(a.k), 0)


@jit
def _write_taps(shared: tuple, task: int, _: int) -> None:
    a, tasks = shared
    size = a.c * a.k
    start, stop = share_of_vectors(size, task, tasks)
    for part in range(1, a.parts):
        for plane in range(PLANES):
            add_all(a.sums + plane * size + start, a.sums + part * a.part_size + plane * size + start, stop - start)
    for i in range(start, stop, LANES):
        own, count = a.sums + i, stop - i
        p, q = _to_taps(*load_four(own, size, count)), _to_taps(*load_four(own + 4 * size, size, count))
        r, s = _to_taps(*load_four(own + 8 * size, size, count)), _to_taps(*load_four(own + 12 * size, size, count))
        for column, four in enumerate(((p[0], q[0], r[0], s[0]), (p[1], q[1], r[1], s[1]), (p[2], q[2], r[2], s[2]))):
            for line, value in enumerate(_to_taps(*four)):
                store(a.filter + (3 * line + column) * size + i, value, count)


def _gradient_sizes(a: Arguments) -> tuple[int, int, int, int]:
    # Small sums are cheap to add up, and more parts even out the threads.
    parts = a.threads * (4 if PLANES * a.c * a.k <= SMALL_SUMS else 1)
    parts = max(min(parts, tile_count(a) // (2 * TILES)), 1)
    return 3, parts, ceil_div((PLANES * a.c + 1) * a.k, 16) * 16, scratch_size(a)


@op(
    "x[n h w c] grad[n out_h out_w k] -> filter[three three c k] bias[k]"
    " | sums[parts part_size] scratch[threads scratch_size]",
    "top left biased",
    lambda a: min(a.c, a.k) > 0,
    _gradient_sizes,
)
def winograd_filter_gradient(a: Arguments) -> None:
    in_parallel(_sum_tiles, a.parts, a.threads, a)
    tasks = task_count(a.parts * a.part_size, a.threads)
    in_parallel(_write_taps, tasks, a.threads, (a, tasks))
    copy(a.bias, a.sums + PLANES * a.c * a.k, a.k)
    for part in range(1, a.parts):
        add_all(a.bias, a.sums + part * a.part_size + PLANES * a.c * a.k, a.k)
