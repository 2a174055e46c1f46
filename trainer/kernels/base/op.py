"""The compiled half of the bridge to TensorFlow: it checks an op's inputs, allocates its outputs, and runs it.

An op is handed its slots: the address of each tensor, and then each size, in the order of its signature.
"""

from collections import namedtuple
from collections.abc import Callable

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from trainer.kernels.base.native import INTEGERS, Arguments, Pointer, Typed, exported, jit, pointer_at, stack
from trainer.kernels.base.threads import count_op
from trainer.kernels.layout import (
    AXES,
    COPY,
    DTYPE,
    FLOAT32,
    GIVEN_SIZES,
    HEADER,
    INPUTS,
    ITEM_BYTES,
    MEASURE,
    MESSAGE,
    OPTIONAL,
    OUTPUTS,
    RANK,
    RESOURCE,
    RUN,
    SETTINGS,
    TENSOR,
)
from trainer.kernels.signature import Signature

MAX_SLOTS = 64
MAX_SIZE, MAX_ELEMENTS = 2**31, 2.0**40  # so that no offset overflows
INVALID_ARGUMENT = 3

signatures: list[Signature] = []

# TensorFlow's C API for kernels, as in tensorflow/c/kernels.h. Its objects are held as integers.
_HANDLE, _INT, _LONG = types.int64, types.int32, types.int64
TF_NewStatus = types.ExternalFunction("TF_NewStatus", _HANDLE())
TF_DeleteStatus = types.ExternalFunction("TF_DeleteStatus", types.void(_HANDLE))
TF_SetStatus = types.ExternalFunction("TF_SetStatus", types.void(_HANDLE, _INT, _HANDLE))
TF_GetCode = types.ExternalFunction("TF_GetCode", _INT(_HANDLE))
TF_Failure = types.ExternalFunction("TF_OpKernelContext_Failure", types.void(_HANDLE, _HANDLE))
TF_GetInput = types.ExternalFunction("TF_GetInput", types.void(_HANDLE, _INT, INTEGERS, _HANDLE))
TF_AllocateOutput = types.ExternalFunction(
    "TF_AllocateOutput", _HANDLE(_HANDLE, _INT, _INT, INTEGERS, _INT, _LONG, _HANDLE)
)
TF_NumDims = types.ExternalFunction("TF_NumDims", _INT(_HANDLE))
TF_Dim = types.ExternalFunction("TF_Dim", _LONG(_HANDLE, _INT))
TF_TensorData = types.ExternalFunction("TF_TensorData", _LONG(_HANDLE))
TF_DeleteTensor = types.ExternalFunction("TF_DeleteTensor", types.void(_HANDLE))
TF_TensorType = types.ExternalFunction("TF_TensorType", _INT(_HANDLE))
TF_TensorElementCount = types.ExternalFunction("TF_TensorElementCount", _LONG(_HANDLE))
TF_TensorByteSize = types.ExternalFunction("TF_TensorByteSize", _LONG(_HANDLE))
# As in kernels_experimental.h. Its three flags are all false here.
TF_GetVariable = types.ExternalFunction(
    "TF_GetInputTensorFromVariable", types.void(_HANDLE, *[_INT] * 4, _HANDLE, INTEGERS, _HANDLE)
)
_memcpy = types.ExternalFunction("memcpy", _LONG(_LONG, _LONG, _LONG))


@exported(types.void(_HANDLE, _HANDLE, _HANDLE))
def copy_tensor(context: int, source: int, target: int) -> None:
    """TensorFlow calls this before a variable is changed while something still reads its old value."""
    _memcpy(TF_TensorData(target), TF_TensorData(source), TF_TensorByteSize(source))
    TF_DeleteTensor(source)
    TF_DeleteTensor(target)


@intrinsic
def _call(_: Typed, function: Typed, slots: Typed) -> Typed:
    def generate(_: Typed, builder: Typed, __: Typed, values: Typed) -> Typed:
        kind = ir.FunctionType(ir.IntType(64), [values[1].type])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.int64(function, slots), generate


@jit
def _read_settings(tensor: int, count: int, sizes: Pointer) -> bool:
    values = pointer_at(TF_TensorData(tensor), types.int64)
    for i in range(count):
        sizes[i] = values[i]
        if not 0 <= values[i] < MAX_SIZE:
            return False
    return sizes[0] > 0  # the threads


@jit
def _has_elements(tensor: int, expected: Pointer, sizes: Pointer) -> bool:
    count = 1.0  # which cannot overflow
    for axis in range(expected[RANK]):
        count *= sizes[expected[AXES + axis]]
    return TF_TensorElementCount(tensor) == count


@jit
def _read_shape(tensor: int, expected: Pointer, sizes: Pointer) -> bool:
    is_variable = expected[DTYPE] == RESOURCE
    if not is_variable and TF_NumDims(tensor) != expected[RANK]:
        return False
    for axis in range(expected[RANK]):
        size, found = expected[AXES + axis], TF_TensorElementCount(tensor) if is_variable else TF_Dim(tensor, axis)
        if found >= MAX_SIZE or (sizes[size] >= 0 and sizes[size] != found):
            return False
        sizes[size] = found
    return True


@jit
def _inputs_fit(op: Pointer, tensors: Pointer, slots: Pointer) -> bool:
    """If the settings go on to give every size, an input may have any shape with the right number of elements."""
    sizes, settings = slots + op[INPUTS] + op[OUTPUTS], tensors[op[INPUTS]]
    count = TF_TensorElementCount(settings)
    if count not in (op[SETTINGS], op[GIVEN_SIZES]) or not _read_settings(settings, count, sizes):
        return False
    for i in range(op[INPUTS]):
        expected, tensor = op + HEADER + i * TENSOR, tensors[i]
        if not tensor or (expected[DTYPE] == RESOURCE and TF_TensorType(tensor) != FLOAT32):
            return False
        is_left_out = expected[OPTIONAL] and TF_NumDims(tensor) == 1 and TF_Dim(tensor, 0) == 0
        fits = is_left_out or (
            _has_elements(tensor, expected, sizes) if count > op[SETTINGS] else _read_shape(tensor, expected, sizes)
        )
        if not fits:
            return False
        slots[i] = 0 if is_left_out else TF_TensorData(tensor)
    return _call(op[MEASURE], slots) != 0


@jit
def _allocate(op: Pointer, context: int, status: int, output: int, sizes: Pointer) -> int:
    """0 if it fails."""
    expected, shape, count, extent = op + HEADER + (op[INPUTS] + output) * TENSOR, stack(TENSOR), 1, 1.0
    for axis in range(expected[RANK]):
        shape[axis] = sizes[expected[AXES + axis]]
        count, extent = count * shape[axis], extent * max(shape[axis], 1)
        if shape[axis] < 0 or extent > MAX_ELEMENTS:
            TF_SetStatus(status, INVALID_ARGUMENT, op[MESSAGE])
            return 0
    return TF_AllocateOutput(
        context, output, expected[DTYPE], shape, expected[RANK], count * expected[ITEM_BYTES], status
    )


@exported(types.void(INTEGERS, _HANDLE))
def compute(op: Pointer, context: int) -> None:
    """What TensorFlow calls, for every one of our ops."""
    slots, tensors, status = stack(MAX_SLOTS), stack(MAX_SLOTS), TF_NewStatus()
    inputs, outputs = op[INPUTS], op[OUTPUTS]
    for i in range(MAX_SLOTS):
        slots[i], tensors[i] = -1, 0
    for i in range(inputs + 1):  # the last holds the settings
        if TF_GetCode(status):
            break
        if i < inputs and op[HEADER + i * TENSOR + DTYPE] == RESOURCE:
            TF_GetVariable(context, i, 0, 0, 0, op[COPY], tensors + i, status)
        else:
            TF_GetInput(context, i, tensors + i, status)
    if not TF_GetCode(status) and not _inputs_fit(op, tensors, slots):
        TF_SetStatus(status, INVALID_ARGUMENT, op[MESSAGE])
    for i in range(outputs):
        if not TF_GetCode(status):
            tensor = tensors[inputs + 1 + i] = _allocate(op, context, status, i, slots + inputs + outputs)
            slots[inputs + i] = TF_TensorData(tensor) if tensor else 0
    if TF_GetCode(status):
        TF_Failure(context, status)
    else:
        count_op(1)
        _call(op[RUN], slots)
        count_op(-1)
    for i in range(inputs + 1 + outputs):
        TF_DeleteTensor(tensors[i])
    TF_DeleteStatus(status)


def _reader(signature: Signature) -> Typed:
    """Makes a named tuple of the slots."""
    names = [one.name for one in signature.tensors] + signature.sizes
    stored = {"bool": "uint8", "variable": "float32"}
    kinds = [types.CPointer(getattr(numba, stored.get(one.dtype, one.dtype))) for one in signature.tensors]
    kind = types.NamedTuple(kinds + [types.int64] * len(signature.sizes), namedtuple(signature.name, names))
    assert len(names) < MAX_SLOTS

    @intrinsic
    def read(_: Typed, slots: Typed) -> Typed:
        return kind(slots), lambda context, builder, _, values: builder.load(
            builder.bitcast(values[0], context.get_value_type(kind).as_pointer())
        )

    return read


def op(
    text: str, settings: str = "", requires: Callable[[Arguments], bool] = lambda a: True, sizes: Callable | None = None
) -> Callable[[Callable], None]:
    """Makes a TensorFlow op of a function that fills its outputs. `text` is its `Signature`.

    `requires` says whether the sizes agree in the ways that the text cannot. `sizes` returns those of the outputs that
    no input or setting gives, in the order of the text.
    """

    def define(function: Callable) -> None:
        signature = Signature(function.__name__, text, settings)
        signatures.append(signature)
        read, body, holds, derive = _reader(signature), jit(function), jit(requires), jit(sizes or (lambda a: (0,)))
        first = len(signature.tensors) + len(signature.given_sizes)

        @exported(types.int64(INTEGERS), f"measure_{signature.name}")
        def measure(slots: Pointer) -> int:
            if not holds(read(slots)):
                return 0
            for i, size in enumerate(derive(read(slots))):
                slots[first + i] = size
            return 1

        @exported(types.int64(INTEGERS), f"run_{signature.name}")
        def run(slots: Pointer) -> int:
            body(read(slots))
            return 0

    return define
