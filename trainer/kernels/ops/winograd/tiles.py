"""Where tiles and their planes lie, and the transform of the inputs."""

from trainer.kernels.base.native import Arguments, Pointer, ceil_div, inline, jit
from trainer.kernels.base.vectors import LANES, Vector, clear, load, store

PLANES = 16
TILES = 48  # at a time, which share one reading of the filter


@inline
def _from_inputs(d0: Vector, d1: Vector, d2: Vector, d3: Vector) -> tuple:
    """Along one axis, as all the small transforms are."""
    return d0 - d2, d1 + d2, d2 - d1, d1 - d3


@inline
def load_four(first: Pointer, step: int, count: int) -> tuple:
    return load(first, count), load(first + step, count), load(first + 2 * step, count), load(first + 3 * step, count)


@inline
def store_four(first: Pointer, step: int, values: tuple, count: int) -> None:
    store(first, values[0], count)
    store(first + step, values[1], count)
    store(first + 2 * step, values[2], count)
    store(first + 3 * step, values[3], count)


@inline
def row_size(channels: int) -> int:
    """Of a plane. At a power of two, rows would fall on the same few lines of the cache, and so would planes."""
    return channels + LANES if channels % 128 == 0 else channels


@inline
def plane_size(channels: int) -> int:
    return (ceil_div(TILES * row_size(channels), 16) | 1) * 16


@inline
def tile_count(a: Arguments) -> int:
    return a.n * ceil_div(a.out_h, 2) * ceil_div(a.out_w, 2)


@inline
def scratch_size(a: Arguments) -> int:
    """The planes of both sides, and a pixel of zeros."""
    return ceil_div(PLANES * (plane_size(a.c) + plane_size(a.k)) + max(a.c, a.k), 16) * 16


@inline
def own_scratch(a: Arguments, thread: int) -> tuple[Pointer, Pointer, Pointer]:
    """A thread's planes of inputs, its planes of outputs, and its pixel of zeros, which is cleared here."""
    inputs = a.scratch + thread * a.scratch_size
    outputs = inputs + PLANES * plane_size(a.c)
    zeros = outputs + PLANES * plane_size(a.k)
    clear(zeros, max(a.c, a.k))
    return inputs, outputs, zeros


@inline
def corner(a: Arguments, tile: int) -> tuple[int, int, int]:
    """The image, line and column of a tile's first output."""
    line, column = divmod(tile, ceil_div(a.out_w, 2))
    image, line = divmod(line, ceil_div(a.out_h, 2))
    return image, 2 * line, 2 * column


@inline
def next_corner(a: Arguments, image: int, y: int, x: int) -> tuple[int, int, int]:
    return (image, y, x + 2) if x + 2 < a.out_w else (image, y + 2, 0) if y + 2 < a.out_h else (image + 1, 0, 0)


@inline
def _input_line(a: Arguments, zeros: Pointer, image: int, y: int, x: int) -> tuple:
    """Where four pixels side by side lie."""
    first, width = a.x + ((image * a.h + y) * a.w + x) * a.c, a.w if 0 <= y < a.h else 0
    return (
        first if 0 <= x < width else zeros,
        first + a.c if 0 <= x + 1 < width else zeros,
        first + 2 * a.c if 0 <= x + 2 < width else zeros,
        first + 3 * a.c if 0 <= x + 3 < width else zeros,
    )


@inline
def _across(line: tuple, c: int, count: int) -> tuple:
    return _from_inputs(
        load(line[0] + c, count), load(line[1] + c, count), load(line[2] + c, count), load(line[3] + c, count)
    )


@inline
def _transform_vector(target: Pointer, plane: int, lines: tuple, c: int, count: int) -> None:
    p, q, r, s = (
        _across(lines[0], c, count),
        _across(lines[1], c, count),
        _across(lines[2], c, count),
        _across(lines[3], c, count),
    )
    store_four(target, 4 * plane, _from_inputs(p[0], q[0], r[0], s[0]), count)
    store_four(target + plane, 4 * plane, _from_inputs(p[1], q[1], r[1], s[1]), count)
    store_four(target + 2 * plane, 4 * plane, _from_inputs(p[2], q[2], r[2], s[2]), count)
    store_four(target + 3 * plane, 4 * plane, _from_inputs(p[3], q[3], r[3], s[3]), count)


@jit
def transform_inputs(a: Arguments, planes: Pointer, plane: int, zeros: Pointer, start: int, stop: int) -> None:
    image, y, x = corner(a, start)
    for tile in range(stop - start):
        top, left, target = y - a.top, x - a.left, planes + tile * row_size(a.c)
        lines = (
            _input_line(a, zeros, image, top, left),
            _input_line(a, zeros, image, top + 1, left),
            _input_line(a, zeros, image, top + 2, left),
            _input_line(a, zeros, image, top + 3, left),
        )
        for c in range(0, a.c - LANES + 1, LANES):
            _transform_vector(target + c, plane, lines, c, LANES)
        if a.c % LANES:
            _transform_vector(target + (a.c - a.c % LANES), plane, lines, a.c - a.c % LANES, a.c % LANES)
        image, y, x = next_corner(a, image, y, x)
