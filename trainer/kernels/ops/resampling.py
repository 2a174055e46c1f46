"""Images with each pixel spread over a block, inside a border of zeros, and the sums of such blocks.

Each is the other's gradient. Between them they pad, upsample and average. Bilinear upsampling is here too.
"""

from trainer.kernels.base.native import Arguments, inline, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.threads import in_parallel, task_count
from trainer.kernels.base.vectors import LANES, add_to, clear, load, splat, store

BLOCKS = "block_h block_w top left"


@inline
def _fits(a: Arguments) -> bool:
    inside = a.top + a.h * a.block_h <= a.large_h and a.left + a.w * a.block_w <= a.large_w
    return inside and min(a.block_h, a.block_w) > 0


@inline
def _tasks(a: Arguments) -> int:
    return task_count(2 * a.n * a.large_h * a.large_w * a.c, a.threads)


@inline
def _runs(a: Arguments) -> tuple[int, int]:
    """Of a small line: how many, and their length. Without blocks along it, the line is one long pixel."""
    return (1, a.w * a.c) if a.block_w == 1 else (a.w, a.c)


@jit
def _spread_lines(a: Arguments, task: int, _: int) -> None:
    (start, stop), (runs, length), scale = share(a.n * a.large_h, task, _tasks(a)), _runs(a), splat(a.scale[0])
    for line in range(start, stop):
        large, row = a.large + line * a.large_w * a.c, (line % a.large_h - a.top) // a.block_h
        if not 0 <= row < a.h:
            clear(large, a.large_w * a.c)
            continue
        small, end = a.small + (line // a.large_h * a.h + row) * a.w * a.c, a.left + a.w * a.block_w
        clear(large, a.left * a.c)
        clear(large + end * a.c, (a.large_w - end) * a.c)
        large += a.left * a.c
        for run in range(runs):
            for _ in range(a.block_w):
                for i in range(0, length, LANES):
                    store(large + i, load(small + run * length + i, length - i) * scale, length - i)
                large += length


@op("small[n h w c] scale[] -> large[n large_h large_w c]", f"large_h large_w {BLOCKS}", lambda a: _fits(a))
def spread(a: Arguments) -> None:
    in_parallel(_spread_lines, _tasks(a), a.threads, a)


@jit
def _sum_lines(a: Arguments, task: int, _: int) -> None:
    (start, stop), (runs, length), scale = share(a.n * a.h, task, _tasks(a)), _runs(a), splat(a.scale[0])
    for line in range(start, stop):
        for row in range(a.block_h):
            large_line = line // a.h * a.large_h + a.top + line % a.h * a.block_h + row
            large, small = a.large + (large_line * a.large_w + a.left) * a.c, a.small + line * a.w * a.c
            for _ in range(runs):
                for i in range(0, length, LANES):
                    sums, left = splat(0.0), length - i
                    for column in range(a.block_w):
                        sums += load(large + column * length + i, left)
                    store(small + i, sums * scale + load(small + i, left) if row else sums * scale, left)
                large, small = large + a.block_w * length, small + length


@op("large[n large_h large_w c] scale[] -> small[n h w c]", f"h w {BLOCKS}", lambda a: _fits(a))
def sum_blocks(a: Arguments) -> None:
    in_parallel(_sum_lines, _tasks(a), a.threads, a)


@inline
def _reached(place: int, factor: int, size: int, backward: int) -> tuple[int, int]:
    """Along one axis: the range of the `size` pixels of `x` that a pixel of `y` may draw on."""
    if backward:
        return max(place * factor - factor // 2, 0), min((place + 1) * factor + factor // 2, size)
    first = (2 * place + 1 - factor) // (2 * factor)
    return max(first, 0), min(first + 2, size)


@inline
def _closeness(small: int, large: int, factor: int, small_size: int) -> float:
    """The weight between two pixels. Their centres count, and the outermost small pixel goes on beyond the edge."""
    return 1 - abs(min(max((large + 0.5) / factor - 0.5, 0.0), small_size - 1.0) - small)


@jit
def _interpolate_lines(a: Arguments, task: int, _: int) -> None:
    start, stop = share(a.n * a.out_h, task, _interpolating_tasks(a))
    for line in range(start, stop):
        image, row = divmod(line, a.out_h)
        (top, bottom), y = _reached(row, a.block_h, a.h, a.backward), a.y + line * a.out_w * a.c
        clear(y, a.out_w * a.c)
        for i in range(top, bottom):
            down = _closeness(row, i, a.block_h, a.out_h) if a.backward else _closeness(i, row, a.block_h, a.h)
            for column in range(a.out_w):
                left, right = _reached(column, a.block_w, a.w, a.backward)
                for j in range(left, right):
                    pair = (column, j, a.block_w, a.out_w) if a.backward else (j, column, a.block_w, a.w)
                    weight, x = splat(down * _closeness(*pair)), a.x + ((image * a.h + i) * a.w + j) * a.c
                    for c in range(0, a.c, LANES):
                        add_to(y + column * a.c + c, load(x + c, a.c - c) * weight, a.c - c)


@inline
def _interpolating_tasks(a: Arguments) -> int:
    return task_count(4 * a.n * max(a.h * a.w, a.out_h * a.out_w) * a.c, a.threads)


@op("x[n h w c] -> y[n out_h out_w c]", "out_h out_w block_h block_w backward", lambda a: a.block_h * a.block_w > 0)
def interpolate(a: Arguments) -> None:
    """Bilinear upsampling by whole factors, or with `backward` its gradient."""
    in_parallel(_interpolate_lines, _interpolating_tasks(a), a.threads, a)
