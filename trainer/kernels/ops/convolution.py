"""Convolution with the channels last: dense, grouped, depthwise and transposed. A dense layer is one of a single pixel.

Pixels are counted through all images at once, and a task takes a range of them. Padding is skipped, not stored.
"""

from typing import NamedTuple

from trainer.kernels.base.native import Arguments, Pointer, address, ceil_div, inline, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.product import ADD, PANEL, RECTIFY, STORE, batch_reduce, no_bias, pack, packed_size
from trainer.kernels.base.threads import in_parallel, task_count
from trainer.kernels.base.vectors import LANES, add_to, clear, copy, load, splat, store, where
from trainer.kernels.base.windows import (
    Axis,
    find_spans,
    input_step,
    most_spans,
    output_step,
    outputs_reading,
    source,
    within,
)

WINDOW = "stride_h stride_w dilation_h dilation_w top left groups"
MOST_PIXELS = 384  # of a task
CACHED_FLOATS = 2**16  # of input that a task reads again and again, which should stay in its core's cache


@inline
def _axes(a: Arguments, transposed: int) -> tuple[Axis, Axis]:
    return (
        Axis(a.h, a.out_h, a.taps_h, a.stride_h, a.dilation_h, a.top, transposed),
        Axis(a.w, a.out_w, a.taps_w, a.stride_w, a.dilation_w, a.left, transposed),
    )


@inline
def _window_fits(a: Arguments) -> bool:
    least = min(a.stride_h, a.stride_w, a.dilation_h, a.dilation_w, a.taps_h, a.taps_w, a.groups, a.c, a.k)
    return least > 0 and a.c % a.groups == 0 and a.k % a.groups == 0


@inline
def _is_depthwise(a: Arguments) -> bool:
    return 1 < a.groups == a.c == a.k


# The forward pass. Transposed, it is also the gradient of the input.


@inline
def _filter_fits(a: Arguments) -> bool:
    wide, narrow = (a.c, a.k) if a.transposed else (a.k, a.c)
    return _window_fits(a) and a.filter_out == wide and a.filter_in * a.groups == narrow


def _convolve_sizes(a: Arguments) -> tuple[int, int, int]:
    taps, (down, across) = a.taps_h * a.taps_w, _axes(a, a.transposed)
    packed = 0 if _is_depthwise(a) else packed_size(taps * a.c, a.k // a.groups)
    return packed, 2 * (most_spans(down) + most_spans(across)), 2 * MOST_PIXELS + 3 * taps


@jit
def _pack_filter(shared: tuple, task: int, _: int) -> None:
    a, tasks = shared
    taps, depth, columns = a.taps_h * a.taps_w, a.c // a.groups, a.k // a.groups
    panels = ceil_div(columns, PANEL)
    start, stop = share(a.groups * panels, task, tasks)
    depth_step, column_step = (1, a.c) if a.transposed else (a.k, 1)
    for panel in range(start, stop):
        group, column = panel // panels, panel % panels * PANEL
        first = a.filter + (group * depth + column * a.c if a.transposed else group * columns + column)
        for tap in range(taps):
            target, own = a.packed + (panel * taps + tap) * depth * PANEL, first + tap * a.filter_in * a.filter_out
            pack(target, own, depth, min(PANEL, columns - column), depth_step, column_step)


@jit
def _list_pixels(a: Arguments, rows: Pointer, span_h: Pointer, span_w: Pointer, start: int, stop: int) -> int:
    """Those from `start` to `stop` that lie in both spans, as a table of rows for the product."""
    down, across = _axes(a, a.transposed)
    count, first_line, end_line = 0, start // a.out_w, ceil_div(stop, a.out_w)
    for image in range(first_line // a.out_h, ceil_div(end_line, a.out_h)):
        top = image * a.out_h + span_h[0]
        first_i, end_i = within(top, output_step(down), span_h[1], first_line, end_line)
        for i in range(first_i, end_i):
            left = (top + i * output_step(down)) * a.out_w + span_w[0]
            reads = (image * a.h + i * input_step(down)) * a.w
            first_j, end_j = within(left, output_step(across), span_w[1], start, stop)
            for j in range(first_j, end_j):
                rows[2 * count] = (reads + j * input_step(across)) * a.c
                rows[2 * count + 1] = (left + j * output_step(across)) * a.k
                count += 1
    return count


@jit
def _list_taps(a: Arguments, batch: Pointer, y: int, x: int) -> int:
    """Those of the output at `y, x` that meet the input, as the product's batch."""
    down, across = _axes(a, a.transposed)
    count, depth, depthwise = 0, a.c // a.groups, _is_depthwise(a)
    for i in range(a.taps_h):
        line = source(down, y, i)
        for j in range(a.taps_w if line >= 0 else 0):
            column = source(across, x, j)
            if column < 0:
                continue
            reads, weights = (line * a.w + column) * a.c, (i * a.taps_w + j) * (a.c if depthwise else depth * PANEL)
            last = batch + 3 * (count - 1)
            if count and a.groups == 1 and reads == last[0] + last[2] and weights == last[1] + last[2] * PANEL:
                last[2] += depth  # neighbours in memory make one longer product
            else:
                last[3], last[4], last[5] = reads, weights, depth
                count += 1
    return count


@jit
def _depthwise(a: Arguments, rows: Pointer, row_count: int, batch: Pointer, taps: int) -> None:
    """Four pixels at a time share each weight. At the end the last pixel stands for those that are missing."""
    for row in range(0, row_count, 4):
        end = 2 * (row_count - 1)
        four = (
            rows + 2 * row,
            rows + min(2 * row + 2, end),
            rows + min(2 * row + 4, end),
            rows + min(2 * row + 6, end),
        )
        x0, x1, x2, x3 = a.x + four[0][0], a.x + four[1][0], a.x + four[2][0], a.x + four[3][0]
        for c in range(0, a.c, LANES):
            left = a.c - c
            y0 = y1 = y2 = y3 = load(a.bias + c, left) if address(a.bias) else splat(0.0)
            for tap in range(taps):
                at, weight = batch[3 * tap] + c, load(a.filter + batch[3 * tap + 1] + c, left)
                y0, y1 = y0 + load(x0 + at, left) * weight, y1 + load(x1 + at, left) * weight
                y2, y3 = y2 + load(x2 + at, left) * weight, y3 + load(x3 + at, left) * weight
            for own, y in ((four[0], y0), (four[1], y1), (four[2], y2), (four[3], y3)):
                store(a.y + own[1] + c, where(y < 0.0, 0.0, y) if a.relu else y, left)


@jit
def _convolve_pixels(shared: tuple, task: int, thread: int) -> None:
    a, spans_h, spans_w, pixels, blocks = shared
    start = task // blocks * pixels
    stop = min(start + pixels, a.n * a.out_h * a.out_w)
    rows = a.tables + thread * a.table_size
    batch = rows + 2 * MOST_PIXELS
    depth, columns = a.c // a.groups, a.k // a.groups
    panel_size = a.taps_h * a.taps_w * depth * PANEL
    first, end = share(ceil_div(columns, PANEL), task % blocks, blocks)
    width, mode = min(end * PANEL, columns) - first * PANEL, RECTIFY if a.relu else STORE
    for i in range(spans_h):
        for j in range(spans_h, spans_h + spans_w):
            row_count = _list_pixels(a, rows, a.spans + 2 * i, a.spans + 2 * j, start, stop)
            if not row_count:
                continue
            taps = _list_taps(a, batch, a.spans[2 * i], a.spans[2 * j])
            if _is_depthwise(a):
                _depthwise(a, rows, row_count, batch, taps)
                continue
            for group in range(a.groups):
                column = group * columns + first * PANEL
                x, bias = a.x + group * depth, a.bias + (column if address(a.bias) else 0)
                b = a.packed + (group * ceil_div(columns, PANEL) + first) * panel_size
                batch_reduce(a.y + column, x, b, bias, rows, row_count, batch, taps, 1, PANEL, panel_size, width, mode)


@op(
    "x[n h w c] filter[taps_h taps_w filter_in filter_out] bias[k]? -> y[n out_h out_w k]"
    " | packed[packed_size] spans[spans_size]:int64 tables[threads table_size]:int64",
    f"out_h out_w k {WINDOW} transposed relu",
    lambda a: _filter_fits(a),
    _convolve_sizes,
)
def convolve(a: Arguments) -> None:
    total = a.n * a.out_h * a.out_w
    if not total:
        return
    if a.packed_size:
        tasks = task_count(4 * a.packed_size, a.threads)
        in_parallel(_pack_filter, tasks, a.threads, (a, tasks))
    down, across = _axes(a, a.transposed)
    spans_h = find_spans(down, a.spans)
    spans_w = find_spans(across, a.spans + 2 * spans_h)
    pixels = min(max(CACHED_FLOATS // a.c // 48 * 48, 96), MOST_PIXELS)
    chunks = ceil_div(total, pixels)
    wanted = task_count(total * (a.k + a.taps_h * a.taps_w * a.filter_in * a.filter_out // 32), a.threads)
    blocks = min(ceil_div(wanted, chunks), ceil_div(a.k // a.groups, PANEL))
    chunks = max(chunks, min(ceil_div(wanted, blocks), total // 12))
    pixels = ceil_div(total, chunks)
    in_parallel(_convolve_pixels, ceil_div(total, pixels) * blocks, a.threads, (a, spans_h, spans_w, pixels, blocks))


# The gradient of the filter. A task sums over a part of the pixels, for one block of the filter.

CHUNK = 192  # pixels that are summed in registers
MOST_CHANNELS, MOST_COLUMNS = 96, 256  # of a block


class Blocks(NamedTuple):
    groups: int
    depth: int  # a group's input channels
    columns: int  # and its output channels
    down: int  # a group's blocks along the first
    across: int  # and along the second
    parts: int  # of the pixels


@inline
def _blocks(a: Arguments) -> Blocks:
    groups = 1 if _is_depthwise(a) else a.groups
    depth, columns, pixels = a.c // a.groups, a.k // groups, a.n * a.out_h * a.out_w
    down, across = ceil_div(depth, MOST_CHANNELS), ceil_div(columns, MOST_COLUMNS)
    wanted = task_count(pixels * (a.k + a.taps_h * a.taps_w * depth * a.k // 32), a.threads)
    parts = min(ceil_div(wanted, groups * down * across), max(pixels // CHUNK, 1))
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
    down, across = _axes(a, 0)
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
    down, across = _axes(a, 0)
    taps = a.taps_h * a.taps_w
    has_first = source(down, 0, 0) >= 0 and source(across, 0, 0) >= 0
    has_last = source(down, a.out_h - 1, a.taps_h - 1) >= 0 and source(across, a.out_w - 1, a.taps_w - 1) >= 0
    return taps if has_first and has_last and taps * channels <= MOST_CHANNELS and a.c <= MOST_CHANNELS else 1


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
    x = a.x + (column if _is_depthwise(a) else group * blocks.depth + channel)
    packed_grad = a.copies + thread * a.copies_size
    packed_x, batch = packed_grad + CHUNK * MOST_COLUMNS, a.tables + thread * a.table_size
    rows, together = batch + 3 * CHUNK, 1 if _is_depthwise(a) else _taps_at_once(a, channels)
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
        for c in range(0, width if a.biased and down == 0 else 0, LANES):
            total = splat(0.0)
            for pixel in range(stop - start):
                total += load(grad + pixel * a.k + c, width - c)
            add_to(bias + c, total, width - c)
        # Rows that lie far apart would fall on the same few lines of the cache.
        b, b_step, b_panel = grad, a.k, PANEL
        if a.k > 2 * PANEL and not _is_depthwise(a):
            b, b_step, b_panel = packed_grad, PANEL, (stop - start) * PANEL
            pack(b, grad, stop - start, width, a.k, 1)
        for tap in range(taps // together):
            runs = _list_runs(a, batch, tap, start, stop) if start < stop else 0
            if _is_depthwise(a):
                clear(sums + tap * tap_size, 0 if chunk else width)
                _add_depthwise(a, sums + tap * tap_size, x, grad, batch, runs, width)
                continue
            is_copied = a.c > MOST_CHANNELS
            for run in range(runs):
                entry = batch + 3 * run
                for i in range(entry[2] if is_copied else 0):
                    copy(packed_x + (entry[1] + i) * MOST_CHANNELS, x + (entry[0] + i * a.stride_w) * a.c, channels)
                entry[0], entry[1] = entry[1] * MOST_CHANNELS if is_copied else entry[0] * a.c, entry[1] * b_step
            left, step = (packed_x, MOST_CHANNELS) if is_copied else (x, a.stride_w * a.c)
            count, mode = together * channels, ADD if chunk else STORE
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
            for c in range(0, a.k, LANES):
                add_to(target + c, load(a.parts + part * a.part_size + row * a.k + c, a.k - c), a.k - c)


@op(
    "x[n h w c] grad[n out_h out_w k] -> filter[taps_h taps_w depth k] bias[k]"
    " | parts[further_parts part_size] copies[threads copies_size] tables[threads table_size]:int64",
    f"taps_h taps_w {WINDOW} biased",
    lambda a: _window_fits(a),
    _filter_gradient_sizes,
)
def filter_gradient(a: Arguments) -> None:
    """The bias's gradient is zero unless `biased` is set."""
    blocks = _blocks(a)
    in_parallel(_sum_block, blocks.parts * blocks.groups * blocks.down * blocks.across, a.threads, (a, blocks))
    if a.further_parts:
        tasks = task_count(a.further_parts * a.part_size, a.threads)
        in_parallel(_add_parts, tasks, a.threads, (a, tasks))
