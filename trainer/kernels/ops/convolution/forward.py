"""The forward pass. Transposed, it is also the gradient of the input."""

from trainer.kernels.base.native import Arguments, Pointer, address, ceil_div, inline, jit, share
from trainer.kernels.base.op import op
from trainer.kernels.base.product import PAIRS, PANEL, RECTIFY, STORE, batch_reduce, pack, packed_size
from trainer.kernels.base.threads import in_parallel, task_count
from trainer.kernels.base.vectors import LANES, load, splat, store, where
from trainer.kernels.ops.convolution.geometry import (
    WINDOW,
    axes,
    find_spans,
    input_step,
    is_depthwise,
    most_spans,
    output_step,
    source,
    window_fits,
    within,
)

MOST_PIXELS = 384  # of a task
CACHED_FLOATS = 2**16  # of input that a task reads again and again, which should stay in its core's cache


@inline
def _filter_fits(a: Arguments) -> bool:
    wide, narrow = (a.c, a.k) if a.transposed else (a.k, a.c)
    return window_fits(a) and a.filter_out == wide and a.filter_in * a.groups == narrow


def _convolve_sizes(a: Arguments) -> tuple[int, int, int]:
    taps, (down, across) = a.taps_h * a.taps_w, axes(a, a.transposed)
    packed = 0 if is_depthwise(a) else packed_size(taps * a.c, a.k // a.groups)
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
    down, across = axes(a, a.transposed)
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
    down, across = axes(a, a.transposed)
    count, depth, depthwise = 0, a.c // a.groups, is_depthwise(a)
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
    width, mode = min(end * PANEL, columns) - first * PANEL, (RECTIFY if a.relu else STORE) + a.pairs * PAIRS
    for i in range(spans_h):
        for j in range(spans_h, spans_h + spans_w):
            row_count = _list_pixels(a, rows, a.spans + 2 * i, a.spans + 2 * j, start, stop)
            if not row_count:
                continue
            taps = _list_taps(a, batch, a.spans[2 * i], a.spans[2 * j])
            if is_depthwise(a):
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
    down, across = axes(a, a.transposed)
    spans_h = find_spans(down, a.spans)
    spans_w = find_spans(across, a.spans + 2 * spans_h)
    pixels = min(max(CACHED_FLOATS // a.c // 48 * 48, 96), MOST_PIXELS)
    chunks = ceil_div(total, pixels)
    wanted = task_count(total * (a.k + a.taps_h * a.taps_w * a.filter_in * a.filter_out // 32), a.threads)
    blocks = min(ceil_div(wanted, chunks), ceil_div(a.k // a.groups, PANEL))
    chunks = max(chunks, min(ceil_div(wanted, blocks), total // 12))
    pixels = ceil_div(total, chunks)
    in_parallel(_convolve_pixels, ceil_div(total, pixels) * blocks, a.threads, (a, spans_h, spans_w, pixels, blocks))
