"""Pairs of bfloat16 in the place of one float32. Whatever only moves floats can move pairs too."""

import os

from llvmlite import ir

from trainer.kernels import machine
from trainer.kernels.base.native import Pointer, Typed, inline
from trainer.kernels.base.vectors import (
    FLOAT_LANES,
    INT_LANES,
    LANES,
    fused_multiply_add,
    llvm_call,
    primitive,
    splat,
    stream,
    stream_to,
    vector,
)

IS_NATIVE = bool(os.environ[machine.BFLOAT16_VARIABLE])  # whether the processor can multiply pairs
HIGH_HALF, QUIET_NAN = -(2**16), 0x7FC0_0000


class _Bfloat16(ir.Type):
    """llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"


HALF_LANES = ir.VectorType(_Bfloat16(), 2 * LANES)


def _each(number: int) -> Typed:
    return INT_LANES([number] * LANES)


def _rounded(builder: Typed, x: Typed) -> Typed:
    """To the nearest, and a tie to the even one. The result is in the high half."""
    bits = builder.bitcast(x, INT_LANES)
    raised = builder.add(builder.add(bits, _each(0x7FFF)), builder.and_(builder.lshr(bits, _each(16)), _each(1)))
    return builder.select(builder.fcmp_ordered("==", x, x), builder.and_(raised, _each(HIGH_HALF)), _each(QUIET_NAN))


def _paired(builder: Typed, low: Typed, high: Typed) -> Typed:
    return builder.bitcast(
        builder.or_(builder.lshr(_rounded(builder, low), _each(16)), _rounded(builder, high)), FLOAT_LANES
    )


def _halves(builder: Typed, pairs: Typed) -> list[Typed]:
    bits = builder.bitcast(pairs, INT_LANES)
    return [
        builder.bitcast(half, FLOAT_LANES)
        for half in (builder.shl(bits, _each(16)), builder.and_(bits, _each(HIGH_HALF)))
    ]


def multiply_pairs_and_add(builder: Typed, left: Typed, right: Typed, sums: Typed) -> Typed:
    if IS_NATIVE:
        both = (builder.bitcast(one, HALF_LANES) for one in (left, right))
        return llvm_call(builder, f"llvm.x86.avx512bf16.dpbf16ps.{32 * LANES}", FLOAT_LANES, sums, *both)
    for factors in zip(_halves(builder, left), _halves(builder, right), strict=True):
        sums = fused_multiply_add(builder, *factors, sums)
    return sums


paired = primitive(vector, _paired, vector, vector)
sum_of_halves = primitive(vector, lambda builder, pairs: builder.fadd(*_halves(builder, pairs)), vector)


@inline
def pair_halves(target: Pointer, row: Pointer, length: int, half: int, start: int, stop: int) -> None:
    """Those from `start` to `stop`. Where the second half is the shorter, zeros fill it up."""
    for i in range(start, stop, LANES):
        left = min(length - half, stop) - i
        high = stream(row + half + i, left) if left > 0 else splat(0.0)
        stream_to(target + i, paired(stream(row + i, stop - i), high), stop - i)
