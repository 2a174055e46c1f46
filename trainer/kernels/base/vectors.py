"""One vector of float32 for Numba, as wide as the processor's registers. It has the usual operators."""

import operator
import os
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from trainer.kernels import machine
from trainer.kernels.base.native import Pointer, Typed, inline

type Vector = Any

LANES, REGISTERS = machine.VECTORS[os.environ[machine.VARIABLE]]
INT32, INT64 = ir.IntType(32), ir.IntType(64)
FLOAT_LANES, INT_LANES, BIT_LANES = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), INT32, ir.IntType(1)))
AHEAD = 512  # floats
ZEROS = FLOAT_LANES([0.0] * LANES)


class _Lanes(types.Type):
    pass


vector, mask = _Lanes("vector"), _Lanes("mask")
register_model(_Lanes)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, FLOAT_LANES if kind == vector else BIT_LANES)
)


def llvm_call(builder: Typed, name: str, result: Typed, *values: Typed) -> Typed:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def fused_multiply_add(builder: Typed, left: Typed, right: Typed, sums: Typed) -> Typed:
    return llvm_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOAT_LANES, left, right, sums)


def broadcast(builder: Typed, scalar: Typed) -> Typed:
    empty = ir.VectorType(scalar.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, INT32(0)), empty, INT_LANES([0] * LANES))


def first_lanes(builder: Typed, count: Typed) -> Typed:
    return builder.icmp_signed("<", INT_LANES(list(range(LANES))), broadcast(builder, builder.trunc(count, INT32)))


def read(builder: Typed, pointer: Typed, lanes: Typed = None) -> Typed:
    """Memory outside `lanes` is not touched."""
    pointer = builder.bitcast(pointer, FLOAT_LANES.as_pointer())
    if lanes is None:
        return builder.load(pointer, align=4)
    return llvm_call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOAT_LANES, pointer, INT32(4), lanes, ZEROS)


def write(builder: Typed, pointer: Typed, value: Typed, lanes: Typed = None) -> None:
    pointer = builder.bitcast(pointer, FLOAT_LANES.as_pointer())
    if lanes is None:
        builder.store(value, pointer, align=4)
    else:
        llvm_call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, pointer, INT32(4), lanes)


def _flags(builder: Typed, pointer: Typed, lanes: Typed = None) -> Typed:
    kind = ir.VectorType(ir.IntType(8), LANES)
    pointer, zeros = builder.bitcast(pointer, kind.as_pointer()), kind([0] * LANES)
    if lanes is None:
        return builder.icmp_unsigned("!=", builder.load(pointer, align=1), zeros)
    some = llvm_call(builder, f"llvm.masked.load.v{LANES}i8.p0", kind, pointer, INT32(1), lanes, zeros)
    return builder.icmp_unsigned("!=", some, zeros)


def primitive(result: Typed, emit: Callable, *parameters: Typed) -> Any:
    """`emit(builder, *values)` as a function for Numba. A number in a vector's place fills every lane."""

    def define(_: Typed, *given: Typed) -> Typed:
        def generate(context: Typed, builder: Typed, _: Typed, packed: Typed) -> Typed:
            def converted(value: Typed, kind: Typed, wanted: Typed) -> Typed:
                if wanted == vector and kind != vector:
                    return broadcast(builder, context.cast(builder, value, kind, types.float32))
                return value if wanted is None else context.cast(builder, value, kind, wanted)

            return emit(
                builder, *map(converted, cgutils.unpack_tuple(builder, packed[0]), given, parameters, strict=True)
            )

        return result(types.StarArgTuple.from_types(given)), generate

    return intrinsic(define)


def _operator(python: Callable, function: Any) -> None:
    overload(python, jit_options={"forceinline": True})(
        lambda x, y: (lambda x, y: function(x, y)) if {x, y} & {vector, mask} else None
    )


def _arithmetic(name: str) -> Any:
    return primitive(vector, lambda builder, x, y: getattr(builder, name)(x, y, flags=("contract",)), vector, vector)


def _comparison(sign: str) -> Any:
    return primitive(mask, lambda builder, x, y: builder.fcmp_ordered(sign, x, y), vector, vector)


for _python, _name in ((operator.add, "fadd"), (operator.iadd, "fadd"), (operator.sub, "fsub")):
    _operator(_python, _arithmetic(_name))
for _python, _name in ((operator.mul, "fmul"), (operator.imul, "fmul"), (operator.truediv, "fdiv")):
    _operator(_python, _arithmetic(_name))
for _python, _name in ((operator.lt, "<"), (operator.gt, ">"), (operator.eq, "==")):
    _operator(_python, _comparison(_name))
_operator(operator.and_, primitive(mask, lambda builder, x, y: builder.and_(x, y), mask, mask))


def _folded(combine: Callable) -> Any:
    def emit(builder: Typed, x: Typed) -> Typed:
        for distance in (2**power for power in reversed(range(LANES.bit_length() - 1))):
            other = builder.shuffle_vector(x, x, INT_LANES([lane ^ distance for lane in range(LANES)]))
            x = combine(builder, x, other)
        return builder.extract_element(x, INT32(0))

    return primitive(types.float32, emit, vector)


def _bits_as_exponent(builder: Typed, x: Typed) -> Typed:
    return builder.bitcast(builder.shl(builder.bitcast(x, INT_LANES), INT_LANES([23] * LANES)), FLOAT_LANES)


def _transpose(builder: Typed, target: Typed, target_step: Typed, source: Typed, source_step: Typed) -> None:
    rows = [read(builder, builder.gep(source, [builder.mul(source_step, INT64(row))])) for row in range(LANES)]
    # Each round swaps one bit of the row's number with that bit of the column's.
    for bit in (2**power for power in range(LANES.bit_length() - 1)):
        low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
        rows = [
            builder.shuffle_vector(rows[row & ~bit], rows[row | bit], INT_LANES([lane + (row & bit) for lane in low]))
            for row in range(LANES)
        ]
    for number, row in enumerate(rows):
        write(builder, builder.gep(target, [builder.mul(target_step, INT64(number))]), row)


def _fetch(builder: Typed, pointer: Typed) -> None:
    """Asks for the line to be brought into the cache. Any address will do."""
    llvm_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))


_prefetch = primitive(types.void, _fetch, None)
splat = primitive(vector, lambda _, x: x, vector)
where = primitive(vector, lambda builder, *values: builder.select(*values), mask, vector, vector)
sqrt = primitive(vector, lambda builder, x: llvm_call(builder, f"llvm.sqrt.v{LANES}f32", FLOAT_LANES, x), vector)
total = _folded(lambda builder, x, y: builder.fadd(x, y))
largest = _folded(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))
bits_as_exponent = primitive(vector, _bits_as_exponent, vector)
transpose = primitive(types.void, _transpose, None, types.int64, None, types.int64)  # a square of LANES by LANES
_first = primitive(mask, first_lanes, types.int64)
_read, _read_some = primitive(vector, read, None), primitive(vector, read, None, mask)
_read_flags, _read_some_flags = primitive(mask, _flags, None), primitive(mask, _flags, None, mask)
_write, _write_some = primitive(types.void, write, None, vector), primitive(types.void, write, None, vector, mask)


@inline
def first(count: int) -> Any:
    """A mask of so many lanes."""
    return _first(max(min(count, LANES), 0))


@inline
def load(pointer: Pointer, count: int = LANES) -> Vector:
    """With zeros in the lanes from `count` on."""
    return _read(pointer) if count >= LANES else _read_some(pointer, _first(count))


@inline
def stream(pointer: Pointer, count: int = LANES) -> Vector:
    """A `load` in a long pass. The processor's own fetching ahead stops at the end of each page."""
    _prefetch(pointer + AHEAD)
    return load(pointer, count)


@inline
def store(pointer: Pointer, value: Vector, count: int = LANES) -> None:
    if count >= LANES:
        _write(pointer, value)
    else:
        _write_some(pointer, value, _first(count))


@inline
def stream_to(pointer: Pointer, value: Vector, count: int = LANES) -> None:
    _prefetch(pointer + AHEAD)
    store(pointer, value, count)


@inline
def load_flags(pointer: Pointer, count: int = LANES) -> Any:
    """A mask from a byte for each lane."""
    return _read_flags(pointer) if count >= LANES else _read_some_flags(pointer, _first(count))


@inline
def copy(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(target + i, load(source + i, count - i), count - i)


@inline
def clear(target: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(target + i, splat(0.0), count - i)


@inline
def add_to(target: Pointer, value: Vector, count: int = LANES) -> None:
    store(target, load(target, count) + value, count)


@inline
def add_all(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        add_to(target + i, load(source + i, count - i), count - i)
