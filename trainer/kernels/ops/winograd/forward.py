"""The forward pass. Transposed, it is also the gradient of the input."""

from trainer.kernels.base.native import Arguments, Pointer, address, ceil_div, inline, jit, stack
from trainer.kernels.base.op import op
from trainer.kernels.base.product import (
    PANEL,
    STORE,
    batch_reduce,
    no_bias,
    pack,
    packed_size,
)
from trainer.kernels.base.threads import in_parallel, share_of_vectors, task_count
from trainer.kernels.base.vectors import LANES, Vector, load, splat, store, where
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

TABLE = 2 * TILES


@inline
def _from_taps(g0: Vector, g1: Vector, g2: Vector) -> tuple:
    return g0, (g0 + g2 + g1) * 0.5, (g0 + g2 - g1) * 0.5, g2


@inline
def _to_outputs(m0: Vector, m1: Vector, m2: Vector, m3: Vector) -> tuple:
    return m0 + m1 + m2, m1 - m2 - m3


@jit
def _transform_filter(shared: tuple, task: int, _: int) -> None:
    a, tasks = shared
    size = a.c * a.k
    start, stop = share_of_vectors(size, task, tasks)
    # Transposed, the taps come in reverse.
    taps, tap = (a.filter + 8 * size, -size) if a.transposed else (a.filter, size)
    for i in range(start, stop, LANES):
        own, count, target, plane = taps + i, size - i, a.transformed + i, a.filter_plane
        p = _from_taps(load(own, count), load(own + tap, count), load(own + 2 * tap, count))
        q = _from_taps(load(own + 3 * tap, count), load(own + 4 * tap, count), load(own + 5 * tap, count))
        r = _from_taps(load(own + 6 * tap, count), load(own + 7 * tap, count), load(own + 8 * tap, count))
        for column, three in enumerate(
            ((p[0], q[0], r[0]), (p[1], q[1], r[1]), (p[2], q[2], r[2]), (p[3], q[3], r[3]))
        ):
            store_four(target + column * plane, 4 * plane, _from_taps(*three), count)


@jit
def _pack_plane(a: Arguments, plane: int, _: int) -> None:
    depth_step, column_step = (1, a.c) if a.transposed else (a.k, 1)
    pack(a.packed + plane * a.packed_size, a.transformed + plane * a.filter_plane, a.c, a.k, depth_step, column_step)


@inline
def _finish(a: Arguments, target: Pointer, y: Vector, bias: Vector, count: int) -> None:
    store(target, where(y + bias < 0.0, 0.0, y + bias) if a.relu else y + bias, count)


@jit
def _write_outputs(a: Arguments, planes: Pointer, plane: int, start: int, stop: int) -> None:
    image, y, x = corner(a, start)
    for tile in range(stop - start):
        first = a.y + ((image * a.out_h + y) * a.out_w + x) * a.k
        # An output beyond the image is written first, to the place of one that then replaces it.
        right, below = a.k if x + 1 < a.out_w else 0, a.out_w * a.k if y + 1 < a.out_h else 0
        for k in range(0, a.k, LANES):
            own, count = planes + tile * row_size(a.k) + k, a.k - k
            p, q = _to_outputs(*load_four(own, plane, count)), _to_outputs(*load_four(own + 4 * plane, plane, count))
            r = _to_outputs(*load_four(own + 8 * plane, plane, count))
            s = _to_outputs(*load_four(own + 12 * plane, plane, count))
            lefts, rights = _to_outputs(p[0], q[0], r[0], s[0]), _to_outputs(p[1], q[1], r[1], s[1])
            bias = load(a.bias + k, count) if address(a.bias) else splat(0.0)
            _finish(a, first + below + right + k, rights[1], bias, count)
            _finish(a, first + below + k, lefts[1], bias, count)
            _finish(a, first + right + k, rights[0], bias, count)
            _finish(a, first + k, lefts[0], bias, count)
        image, y, x = next_corner(a, image, y, x)


@jit
def _convolve_tiles(a: Arguments, task: int, thread: int) -> None:
    start, stop = task * TILES, min((task + 1) * TILES, tile_count(a))
    narrow, wide = plane_size(a.c), plane_size(a.k)
    inputs, outputs, zeros = own_scratch(a, thread)
    transform_inputs(a, inputs, narrow, zeros, start, stop)
    rows, batch = stack(TABLE), stack(3)  # which `matmul` would fill anew for each plane
    batch[0], batch[1], batch[2] = 0, 0, a.c
    for row in range(stop - start):
        rows[2 * row], rows[2 * row + 1] = row * row_size(a.c), row * row_size(a.k)
    for i in range(PLANES):
        c, b = outputs + i * wide, a.packed + i * a.packed_size
        batch_reduce(
            c, inputs + i * narrow, b, no_bias(), rows, stop - start, batch, 1, 1, PANEL, a.c * PANEL, a.k, STORE
        )
    _write_outputs(a, outputs, wide, start, stop)


def _filter_fits(a: Arguments) -> bool:
    narrow, wide = (a.k, a.c) if a.transposed else (a.c, a.k)
    return a.three == 3 and a.filter_in == narrow and a.filter_out == wide and min(a.c, a.k) > 0


@op(
    "x[n h w c] filter[three three filter_in filter_out] bias[k]? -> y[n out_h out_w k]"
    " | transformed[planes filter_plane] packed[planes packed_size] scratch[threads scratch_size]",
    "out_h out_w k top left transposed relu",
    _filter_fits,
    lambda a: (PLANES, a.c * a.k + LANES, packed_size(a.c, a.k), scratch_size(a)),
)
def winograd(a: Arguments) -> None:
    """`top` and `left` are the padding of `x`, also where it is transposed."""
    tasks = task_count(2 * PLANES * a.c * a.k, a.threads)
    in_parallel(_transform_filter, tasks, a.threads, (a, tasks))
    in_parallel(_pack_plane, PLANES, min(tasks, a.threads), a)
    in_parallel(_convolve_tiles, ceil_div(tile_count(a), TILES), a.threads, a)
