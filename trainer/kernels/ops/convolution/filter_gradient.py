"""The gradient of the filter. A task sums over a part of the pixels, for one block of the filter."""

from typing import NamedTuple

from trainer.kernels.base.native import Arguments, Pointer, ceil_div, inline, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.product import (
    ADD,
    PAIRS,
    PANEL,
    STORE,
    add_columns,
    batch_reduce,
    no_bias,
    pack,
)
from trainer.kernels.base.threads import in_parallel, task_count
from trainer.kernels.base.vectors import LANES, add_all, add_to, clear, copy, load, splat
from trainer.kernels.ops.convolution.geometry import (
    WINDOW,
    axes,
    is_depthwise,
    outputs_reading,
    source,
    window_fits,
)

CHUNK = 192  # pixels that are summed in registers
MOST_CHANNELS, MOST_COLUMNS = 144, 256  # of a block
NEAR = 96  # floats between rows, beyond which they would fall on the same few lines of the cache


class Blocks(NamedTuple):
    groups: int
    depth: int  # a group's input channels
    columns: int  # and its output channels
    down: int  # a group's blocks along the first
    across: int  # and along the second
    parts: int  # of the pixels


@inline
def _blocks(a: Arguments) -> Blocks:
    groups = 1 if is_depthwise(a) else a.groups
    depth, columns, pixels = a.c // a.groups, a.k // groups, a.n * a.out_h * a.out_w
    down, across = ceil_div(depth, MOST_CHANNELS), ceil_div(columns, MOST_COLUMNS)
    wanted = task_count(pixels * (a.k + a.taps_h * a.taps_w * depth * a.k // 32), a.threads)
    parts = min(ceil_div(wanted, groups * down * across), max(pixels // CHUNK, 1))
    parts -= parts % a.threads if parts > a.threads else 0  # so that no thread is left with one more
    return Blocks(groups, depth, columns, down, across, parts)


def _filter_gradient_sizes(a: Arguments) -> tuple[int, int, int, int, int]:
    blocks = _blocks(a)
    part_size = (a.taps_h * a.taps_w * blocks.depth + 1) * a.k
    return (
        blocks.depth,
        blocks.parts - 1,
        part_size,
        CHUNK * (MOST_CHANNELS + MOST_COLUMNS),
        3 * CHUNK + 2 * MOST_CHANNELS,
    )


@jit
def _list_runs(a: Arguments, batch: Pointer, tap: int, start: int, stop: int) -> int:
    """The runs of pixels from `start` to `stop` in which a tap meets the input: its pixel, theirs, and their number."""
    down, across = axes(a, 0)
    i, j = divmod(tap, a.taps_w)
    first_x, end_x = outputs_reading(across, j)
    count, first_line = 0, start // a.out_w
    image, y = divmod(first_line, a.out_h)
    for line in range(first_line, ceil_div(stop, a.out_w)):
        x, end = max(first_x, start - line * a.out_w), min(end_x, stop - line * a.out_w)
        row = source(down, y, i)
        if x < end and row >= 0:
            reads, pixel = (image * a.h + row) * a.w + source(across, x, j), line * a.out_w + x - start
            last = batch + 3 * (count - 1)
            if count and reads == last[0] + last[2] * a.stride_w and pixel == last[1] + last[2]:
                last[2] += end - x
            else:
                last[3], last[4], last[5] = reads, pixel, end - x
                count += 1
        image, y = (image + 1, 0) if y + 1 == a.out_h else (image, y + 1)
    return count


@jit
def _add_depthwise(
    a: Arguments, sums: Pointer, x: Pointer, grad: Pointer, batch: Pointer, runs: int, width: int
) -> None:
    """Two vectors of channels at a time, which is a cache line or more."""
    for c in range(0, width, 2 * LANES):
        low, high, left = splat(0.0), splat(0.0), width - c
        for run in range(runs):
            reads, own = x + batch[3 * run] * a.c + c, grad + batch[3 * run + 1] * a.k + c
            for _ in range(batch[3 * run + 2]):
                low += load(reads, left) * load(own, left)
                if left > LANES:
                    high += load(reads + LANES, left - LANES) * load(own + LANES, left - LANES)
                reads, own = reads + a.stride_w * a.c, own + a.k
        add_to(sums + c, low, left)
        if left > LANES:
            add_to(sums + c + LANES, high, left - LANES)


@inline
def _taps_at_once(a: Arguments, channels: int) -> int:
    """Few channels would leave a tile nearly empty. Without padding, all taps read the same runs and can share one."""
    down, across = axes(a, 0)
    taps = a.taps_h * a.taps_w
    has_first = source(down, 0, 0) >= 0 and source(across, 0, 0) >= 0
    has_last = source(down, a.out_h - 1, a.taps_h - 1) >= 0 and source(across, a.out_w - 1, a.taps_w - 1) >= 0
    return taps if has_first and has_last and taps * channels <= MOST_CHANNELS and a.c <= NEAR else 1


@jit
def _sum_block(shared: tuple, task: int, thread: int) -> None:
    a, blocks = shared
    rest, across = divmod(task, blocks.across)
    rest, down = divmod(rest, blocks.down)
    part, group = divmod(rest, blocks.groups)
    channel, end_channel = share(blocks.depth, down, blocks.down)
    column, end_column = across * MOST_COLUMNS, min((across + 1) * MOST_COLUMNS, blocks.columns)
    channels, width, column = end_channel - channel, end_column - column, group * blocks.columns + column
    taps, tap_size = a.taps_h * a.taps_w, blocks.depth * a.k
    sums, bias = (a.parts + (part - 1) * a.part_size) if part else a.filter, a.bias + column
    sums, bias = sums + channel * a.k + column, (sums + taps * tap_size + column) if part else bias
    x = a.x + (column if is_depthwise(a) else group * blocks.depth + channel)
    packed_grad = a.copies + thread * a.copies_size
    packed_x, batch = packed_grad + CHUNK * MOST_COLUMNS, a.tables + thread * a.table_size
    rows, together = batch + 3 * CHUNK, 1 if is_depthwise(a) else _taps_at_once(a, channels)
    for row in range(together * channels):
        tap, own = divmod(row, channels)
        shift = tap // a.taps_w * a.dilation_h * a.w + tap % a.taps_w * a.dilation_w
        rows[2 * row], rows[2 * row + 1] = shift * a.c + own, tap * tap_size + own * a.k

    first, end = share(a.n * a.out_h * a.out_w, part, blocks.parts)
    if down == 0:
        clear(bias, width)
    chunks = max(ceil_div(end - first, CHUNK), 1)
    for chunk in range(chunks):
        start, stop = share(end - first, chunk, chunks)
        start, stop, grad = first + start, first + stop, a.grad + (first + start) * a.k + column
        if a.biased and down == 0:
            add_columns(bias, grad, stop - start, width, a.k, a.pairs)
        b, b_step, b_panel = grad, a.k, PANEL
        if a.k > NEAR and not is_depthwise(a):
            b, b_step, b_panel = packed_grad, PANEL, (stop - start) * PANEL
            pack(b, grad, stop - start, width, a.k, 1)
        for tap in range(taps // together):
            runs = _list_runs(a, batch, tap, start, stop) if start < stop else 0
            if is_depthwise(a):
                clear(sums + tap * tap_size, 0 if chunk else width)
                _add_depthwise(a, sums + tap * tap_size, x, grad, batch, runs, width)
                continue
            is_copied = a.c > NEAR
            for run in range(runs):
                entry = batch + 3 * run
                for i in range(entry[2] if is_copied else 0):
                    copy(packed_x + (entry[1] + i) * MOST_CHANNELS, x + (entry[0] + i * a.stride_w) * a.c, channels)
                entry[0], entry[1] = entry[1] * MOST_CHANNELS if is_copied else entry[0] * a.c, entry[1] * b_step
            left, step = (packed_x, MOST_CHANNELS) if is_copied else (x, a.stride_w * a.c)
            count, mode = together * channels, (ADD if chunk else STORE) + a.pairs * PAIRS
            batch_reduce(
                sums + tap * tap_size, left, b, no_bias(), rows, count, batch, runs, step, b_step, b_panel, width, mode
            )


@jit
def _add_parts(shared: tuple, task: int, _: int) -> None:
    a, tasks = shared
    start, stop = share(a.part_size // a.k, task, tasks)
    for row in range(start, stop):
        target = a.bias if (row + 1) * a.k == a.part_size else a.filter + row * a.k
        for part in range(a.further_parts):
            add_all(target, a.parts + part * a.part_size + row * a.k, a.k)


@op(
    "x[n h w c] grad[n out_h out_w k] -> filter[taps_h taps_w depth k] bias[k]"
    " | parts[further_parts part_size] copies[threads copies_size] tables[threads table_size]:int64",
    f"taps_h taps_w {WINDOW} biased",
    lambda a: window_fits(a),
    _filter_gradient_sizes,
)
def filter_gradient(a: Arguments) -> None:
    """The bias's gradient is zero unless `biased` is set."""
    blocks = _blocks(a)
    in_parallel(_sum_block, blocks.parts * blocks.groups * blocks.down * blocks.across, a.threads, (a, blocks))
    if a.further_parts:
        tasks = task_count(a.further_parts * a.part_size, a.threads)
        in_parallel(_add_parts, tasks, a.threads, (a, tasks))
