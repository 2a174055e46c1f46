"""The few things that kernels need beyond Numba's language: pointers, the stack, and functions in other libraries."""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

# Numba infers its own types. These names are for the reader.
type Pointer = Any
type Arguments = Any  # an op's tensors as pointers, and its sizes, by the names in its signature
type Typed = Any  # what an intrinsic is called with: a Numba type, or LLVM's builder and values

FLOATS, INTEGERS = types.CPointer(types.float32), types.CPointer(types.int64)
OPTIONS = {"error_model": "numpy"}  # a kernel cannot raise

jit = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
inline = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **OPTIONS)
exports: dict[str, tuple[Callable, Typed]] = {}  # by symbol


def exported(signature: Typed, name: str | None = None) -> Callable[[Callable], Any]:
    """A function with a symbol of its own. Other families call it, and do not compile it again."""

    def export(function: Callable) -> Any:
        symbol = f"trainer_{name or function.__name__}"
        exports[symbol] = (function, signature)
        return types.ExternalFunction(symbol, signature)

    return export


@intrinsic
def _advanced(_: Typed, pointer: Typed, count: Typed) -> Typed:
    def generate(context: Typed, builder: Typed, _: Typed, values: Typed) -> Typed:
        return builder.gep(values[0], [context.cast(builder, values[1], count, types.int64)])

    return pointer(pointer, count), generate


@overload(operator.add)
@overload(operator.iadd)
def _pointer_arithmetic(pointer, count) -> Typed:  # type: ignore[no-untyped-def]
    if isinstance(pointer, types.CPointer) and isinstance(count, types.Integer):
        return lambda pointer, count: _advanced(pointer, count)
    return None


@intrinsic
def address(_: Typed, pointer: Typed) -> Typed:
    """0 for an input that was left out."""
    return types.int64(pointer), lambda _, builder, __, values: builder.ptrtoint(values[0], ir.IntType(64))


@intrinsic
def pointer_at(_: Typed, place: Typed, dtype: Typed) -> Typed:
    kind = types.CPointer(dtype.instance_type)
    return kind(types.int64, dtype), lambda context, builder, _, values: builder.inttoptr(
        values[0], context.get_value_type(kind)
    )


@intrinsic(prefer_literal=True)
def stack(_: Typed, count: Typed) -> Typed:
    """So many integers, which last until the calling function returns."""

    def generate(_: Typed, builder: Typed, *unused: Typed) -> Typed:
        return cgutils.alloca_once(builder, ir.IntType(64), size=count.literal_value)

    return INTEGERS(count), generate


@inline
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@inline
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """Where one of so many even parts starts and ends."""
    return count * part // parts, count * (part + 1) // parts
