"""The one matrix product, in the batch-reduce form: C = the sum over a batch of A_i B_i.

Two tables say where the matrices lie, so a convolution needs no copy of its input. `rows` has two integers for each
row: its offset in A, and in C. `batch` has three for each pair of matrices: A's offset, B's, and their depth.
B and C are contiguous along their columns. B may be cut into panels of `PANEL` columns, which `pack` does.
With `PAIRS` added to the mode, each element of A and B is a pair of bfloat16.
"""

import itertools
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trainer.kernels.base import bfloat16, vectors
from trainer.kernels.base.native import (
    FLOATS,
    INTEGERS,
    Pointer,
    Typed,
    address,
    ceil_div,
    exported,
    inline,
    jit,
    pointer_at,
    stack,
)
from trainer.kernels.base.vectors import INT64, LANES, REGISTERS, ZEROS, add_to, copy, load, splat, transpose

# The sums of one tile of C take three quarters of the registers.
TILE_ROWS, TILE_VECTORS = 6, REGISTERS // 8
PANEL = TILE_VECTORS * LANES
STORE, ADD, RECTIFY = range(3)  # what becomes of the result: it replaces C, is added to C, or replaces it after a ReLU
PAIRS = 4
# Without an instruction for them, pairs gain nothing. Then their tiles only have to be right, and quick to compile.
PAIR_ROWS = TILE_ROWS if bfloat16.IS_NATIVE else 1
ROWS_READ_AT_ONCE = 8  # from left to right, which the processor can fetch ahead
ROWS_AT_ONCE = 16 * TILE_ROWS
ROW_TABLE = 2 * ROWS_AT_ONCE

_INT = types.int64
_TILE = types.void(FLOATS, FLOATS, FLOATS, FLOATS, INTEGERS, _INT, INTEGERS, *[_INT] * 5)


def _emit_tile(
    builder: Typed, height: int, width: int, is_ragged: bool, multiply_and_add: Callable, values: Typed
) -> None:
    """Straight code for `height` rows and `width` vectors, since only then do the sums stay in registers."""
    c, a, b, bias, rows, _, batch, batch_count, a_step, b_step, columns, mode = values
    mode = builder.urem(mode, INT64(PAIRS))
    cells = list(itertools.product(range(height), range(width)))
    last = vectors.first_lanes(builder, builder.sub(columns, INT64((width - 1) * LANES))) if is_ragged else None

    def entry(table: Typed, place: int) -> Typed:
        return builder.load(builder.gep(table, [INT64(place)]))

    def read(row: Typed, column: int) -> Typed:
        return vectors.read(builder, builder.gep(row, [INT64(column * LANES)]), last if column == width - 1 else None)

    sums = {cell: cgutils.alloca_once_value(builder, ZEROS) for cell in cells}
    a_rows = [builder.gep(a, [entry(rows, 2 * row)]) for row in range(height)]
    with cgutils.for_range(builder, batch_count) as pair:
        a_start, b_start, depth = (
            entry(builder.gep(batch, [builder.mul(pair.index, INT64(3))]), place) for place in range(3)
        )
        with cgutils.for_range(builder, depth) as step:
            b_row = builder.gep(b, [builder.add(b_start, builder.mul(step.index, b_step))])
            right = [read(b_row, column) for column in range(width)]
            along = builder.add(a_start, builder.mul(step.index, a_step))
            for row in range(height):
                left = vectors.broadcast(builder, builder.load(builder.gep(a_rows[row], [along])))
                for column in range(width):
                    terms = (left, right[column], builder.load(sums[row, column]))
                    builder.store(multiply_and_add(builder, *terms), sums[row, column])

    c_rows = [builder.gep(c, [entry(rows, 2 * row + 1)]) for row in range(height)]
    steps = (
        (cgutils.is_not_null(builder, bias), lambda x, _, column: builder.fadd(x, read(bias, column))),
        (
            builder.icmp_signed("==", mode, INT64(ADD)),
            lambda x, row, column: builder.fadd(x, read(c_rows[row], column)),
        ),
        (
            builder.icmp_signed("==", mode, INT64(RECTIFY)),
            lambda x, *_: builder.select(builder.fcmp_ordered("<", x, ZEROS), ZEROS, x),
        ),
    )
    for applies, changed in steps:
        with builder.if_then(applies):
            for cell in cells:
                builder.store(changed(builder.load(sums[cell]), *cell), sums[cell])
    for row, column in cells:
        place, lanes = builder.gep(c_rows[row], [INT64(column * LANES)]), last if column == width - 1 else None
        vectors.write(builder, place, builder.load(sums[row, column]), lanes)


@intrinsic
def _tile(_: Typed, c, a, b, bias, rows, height, batch, count, a_step, b_step, columns, mode) -> Typed:  # type: ignore[no-untyped-def]
    def generate(_: Typed, builder: Typed, __: Typed, values: Typed) -> None:
        done = builder.append_basic_block()
        # Tiles of pairs are numbered on from the tallest of floats.
        kind = builder.add(values[5], builder.mul(builder.udiv(values[11], INT64(PAIRS)), INT64(TILE_ROWS)))
        switch = builder.switch(builder.add(builder.mul(kind, INT64(PANEL + 1)), values[10]), done)
        for number, wide, is_ragged in itertools.product(
            range(TILE_ROWS + PAIR_ROWS), range(1, TILE_VECTORS + 1), (0, 1)
        ):
            builder.position_at_end(block := builder.append_basic_block())
            for missing in range(1, LANES) if is_ragged else [0]:
                switch.add_case(ir.Constant(INT64, (number + 1) * (PANEL + 1) + wide * LANES - missing), block)
            product = vectors.fused_multiply_add if number < TILE_ROWS else bfloat16.multiply_pairs_and_add
            _emit_tile(builder, number % TILE_ROWS + 1, wide, bool(is_ragged), product, values)
            builder.branch(done)
        builder.position_at_end(done)

    return _TILE, generate


@exported(types.void(*_TILE.args[:10], *[_INT] * 3))
def batch_reduce(
    c: Pointer,
    a: Pointer,
    b: Pointer,
    bias: Pointer,
    rows: Pointer,
    row_count: int,
    batch: Pointer,
    batch_count: int,
    a_step: int,
    b_step: int,
    b_panel: int,
    columns: int,
    mode: int,
) -> None:
    """The steps are along the depth, and `b_panel` is from one panel to the next. `bias` may be null."""
    tiles = ceil_div(row_count, PAIR_ROWS if mode >= PAIRS else TILE_ROWS)
    # Tiles of even height, since one with few rows cannot hide the latency of its additions.
    short, taller = divmod(row_count, max(tiles, 1))
    for start in range(0, columns, PANEL):
        panel, width = b + start // PANEL * b_panel, min(PANEL, columns - start)
        own_bias, row = bias + (start if address(bias) else 0), 0
        for tile in range(tiles):
            height = short + (tile < taller)
            _tile(
                c + start, a, panel, own_bias, rows + 2 * row, height, batch, batch_count, a_step, b_step, width, mode
            )
            row += height


@inline
def no_bias() -> Pointer:
    return pointer_at(0, types.float32)


@exported(types.void(FLOATS, _INT, FLOATS, _INT, _INT, FLOATS, *[_INT] * 6))
def matmul(
    c: Pointer,
    c_row: int,
    a: Pointer,
    a_row: int,
    a_step: int,
    b: Pointer,
    b_step: int,
    b_panel: int,
    row_count: int,
    columns: int,
    depth: int,
    mode: int,
) -> None:
    """One pair of matrices, with evenly spaced rows."""
    rows, batch = stack(ROW_TABLE), stack(3)
    batch[0], batch[1], batch[2] = 0, 0, depth
    for start in range(0, row_count, ROWS_AT_ONCE):
        count = min(ROWS_AT_ONCE, row_count - start)
        for row in range(count):
            rows[2 * row], rows[2 * row + 1] = (start + row) * a_row, (start + row) * c_row
        batch_reduce(c, a, b, no_bias(), rows, count, batch, 1, a_step, b_step, b_panel, columns, mode)


@inline
def packed_size(depth: int, columns: int) -> int:
    return ceil_div(columns, PANEL) * PANEL * depth


@exported(types.void(FLOATS, FLOATS, *[_INT] * 4))
def pack(panels: Pointer, b: Pointer, depth: int, columns: int, depth_step: int, column_step: int) -> None:
    """Copies B so that the product reads it in order, with `b_step` as PANEL. One of the two steps must be 1."""
    if column_step == 1:
        for first in range(0, depth, ROWS_READ_AT_ONCE):
            for start in range(0, columns, PANEL):
                for k in range(first, min(first + ROWS_READ_AT_ONCE, depth)):
                    target, row = panels + start * depth + k * PANEL, b + k * depth_step + start
                    if columns - start >= PANEL:
                        copy(target, row, PANEL)  # which is a few instructions, since its length is known
                    else:
                        copy(target, row, columns - start)
        return
    for start in range(0, columns, PANEL):
        panel, source, width = panels + start * depth, b + start * column_step, min(PANEL, columns - start)
        for j in range(0, width, LANES):
            whole = depth - depth % LANES if j + LANES <= width else 0
            for k in range(0, whole, LANES):
                transpose(panel + k * PANEL + j, PANEL, source + j * column_step + k, column_step)
            for column in range(j, min(j + LANES, width)):
                for k in range(whole, depth):
                    panel[k * PANEL + column] = source[column * column_step + k]


@jit
def add_columns(sums: Pointer, matrix: Pointer, rows: int, columns: int, row_step: int, pairs: int) -> None:
    for first in range(0, rows, ROWS_READ_AT_ONCE):
        for c in range(0, columns, LANES):
            total = splat(0.0)
            for row in range(first, min(first + ROWS_READ_AT_ONCE, rows)):
                values = load(matrix + row * row_step + c, columns - c)
                total += bfloat16.sum_of_halves(values) if pairs else values
            add_to(sums + c, total, columns - c)
