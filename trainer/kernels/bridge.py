"""Kernels as TensorFlow ops, through its C API. A graph holds an op's name and settings, and never an address."""

import ctypes
import functools
import importlib.util
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.config.environment import cache_folder
from trainer.devices import hardware
from trainer.kernels import layout, static_shapes
from trainer.kernels.library import TENSORFLOW_SYMBOLS, Library
from trainer.kernels.machine import Machine
from trainer.kernels.signature import Signature, Tensor
from trainer.kernels.usage import Usage

OP_PREFIX = "Trainer"
families_used = Usage()
_cache: Path | None = None


@functools.cache
def _tensorflow() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")))


@functools.cache
def obstacle() -> str | None:
    """Why no kernel can run here."""
    if importlib.util.find_spec("numba") is None:
        return "Numba is not installed"
    try:
        for name in [*TENSORFLOW_SYMBOLS, "TF_RegisterKernelBuilder", "TF_RegisterOpDefinition"]:
            getattr(_tensorflow(), name)
    except OSError, AttributeError:
        return "this build of TensorFlow has no C API for kernels"
    return None if {"avx2", "asimd"} & set(hardware.cpu_features()) else "the processor has neither AVX2 nor Neon"


def use_cache(folder: Path) -> None:
    """An op is registered once, so a process keeps the library that it has first used."""
    global _cache
    _cache = folder


@functools.cache
def library() -> Library:
    import llvmlite.binding as llvm

    for name in TENSORFLOW_SYMBOLS:
        llvm.add_symbol(name, ctypes.cast(getattr(_tensorflow(), name), ctypes.c_void_p).value)
    return Library(Machine.host(), _cache or cache_folder(None))


def pause_compiling(paused: bool) -> None:
    if library.cache_info().currsize:
        library().pause(paused)


def compiling_seconds() -> float:
    return library().compiling_seconds() if library.cache_info().currsize else 0.0


def threads() -> int:
    return min(tf.config.threading.get_intra_op_parallelism_threads() or hardware.cores(), hardware.cores())


@functools.cache
def _start_workers() -> None:
    """Where we may use every core, each gets a worker that is bound to it. Linux would often wake two on one."""
    serve = ctypes.CFUNCTYPE(None, ctypes.c_int64)(library().address("serve"))

    def work(core: int) -> None:
        if core >= 0:
            os.sched_setaffinity(0, [core])
        serve(core)  # never returns, and holds no lock of Python's

    is_all = 1 < threads() == hardware.cores()
    for core in sorted(os.sched_getaffinity(0)) if is_all else [-1] * (threads() - 1):
        threading.Thread(target=work, args=[core], name="kernels", daemon=True).start()


def busy_seconds() -> float:
    """For which this process has run kernels."""
    return (
        ctypes.CFUNCTYPE(ctypes.c_int64)(library().address("busy_nanoseconds"))() / 1e9
        if _family.cache_info().currsize
        else 0.0
    )


def _c(name: str, *arguments: Any) -> int:
    function = getattr(_tensorflow(), name)
    function.restype = ctypes.c_void_p
    return function(*(ctypes.c_void_p(one) if isinstance(one, int) else one for one in arguments))


def _dtype(tensor: Tensor) -> tf.DType:
    return tf.resource if tensor.is_variable else tf.as_dtype(tensor.dtype)


class Op:
    """Called with its inputs in order and its settings by name, in a graph or eagerly. It has no gradient.

    A variable is given as its handle.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature, self.type = signature, OP_PREFIX + signature.name.title().replace("_", "")
        takes = f"{self.type} takes {signature.text.split('->')[0].strip()}"
        self._message = ctypes.create_string_buffer(f"{takes}. These shapes and settings do not fit.".encode())
        self._table = self._describe()
        self._create = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: self._table.ctypes.data)
        self._register()

    def _describe(self) -> np.ndarray:
        signature = self.signature
        table = np.zeros(layout.HEADER + layout.TENSOR * len(signature.tensors), np.int64)
        table[[layout.MEASURE, layout.RUN]] = [library().address(f"{to}_{signature.name}") for to in ("measure", "run")]
        table[[layout.COPY, layout.MESSAGE]] = library().address("copy_tensor"), ctypes.addressof(self._message)
        parts: list[list] = [signature.inputs, signature.outputs, signature.settings, signature.given_sizes]
        table[[layout.INPUTS, layout.OUTPUTS, layout.SETTINGS, layout.GIVEN_SIZES]] = list(map(len, parts))
        for row, tensor in zip(table[layout.HEADER :].reshape(-1, layout.TENSOR), signature.tensors, strict=True):
            row[[layout.DTYPE, layout.ITEM_BYTES]] = _dtype(tensor).as_datatype_enum, _dtype(tensor).size
            row[[layout.OPTIONAL, layout.RANK]] = tensor.optional, len(tensor.axes)
            row[layout.AXES :][: len(tensor.axes)] = [signature.sizes.index(axis) for axis in tensor.axes]
        return table

    def _register(self) -> None:
        name, status = self.type.encode(), _c("TF_NewStatus")
        definition = _c("TF_NewOpDefinitionBuilder", name)
        for side, tensors in (("Input", self.signature.inputs), ("Output", self.signature.outputs)):
            for one in tensors:
                dtype = {"float32": "float", "float64": "double"}.get(one.dtype, _dtype(one).name)
                _c(f"TF_OpDefinitionBuilderAdd{side}", definition, f"{one.name}: {dtype}".encode())
        _c("TF_OpDefinitionBuilderAddInput", definition, b"settings: int64")
        _c("TF_OpDefinitionBuilderSetIsStateful", definition, any(one.is_variable for one in self.signature.inputs))
        unknown = ctypes.cast(_tensorflow().TF_ShapeInferenceContextSetUnknownShape, ctypes.c_void_p)
        _c("TF_OpDefinitionBuilderSetShapeInferenceFunction", definition, unknown)
        _c("TF_RegisterOpDefinition", definition, status)
        kernel = _c("TF_NewKernelBuilder", name, b"CPU", self._create, library().address("compute"), None)
        _c("TF_RegisterKernelBuilder", name, kernel, status)
        _c("TF_DeleteStatus", status)

    def __call__(self, *inputs: Any, **settings: int | tf.Tensor) -> Any:
        signature, settings = self.signature, {"threads": threads()} | settings
        _start_workers()
        tensors = [
            tf.constant([], one.dtype) if given is None else tf.convert_to_tensor(given, _dtype(one))
            for one, given in zip(signature.inputs, inputs, strict=True)
        ]
        shapes = [None if given is None else tensor.shape for given, tensor in zip(inputs, tensors, strict=True)]
        known, are_all_known = static_shapes.sizes(signature, shapes, settings)
        numbers = [settings[name] for name in signature.settings]
        if are_all_known and not tf.executing_eagerly():
            tensors = list(map(static_shapes.before_reshaping, tensors))
            numbers = [known[name] for name in signature.given_sizes]
        numbers = [tf.cast(one, tf.int64) if tf.is_tensor(one) else int(one) for one in numbers]
        outputs = self.raw(*tensors, tf.convert_to_tensor(numbers, tf.int64))
        results = [
            static_shapes.shaped(tensor, [known.get(axis) for axis in one.axes])
            for one, tensor in zip(signature.results, outputs, strict=False)
        ]
        return results[0] if len(results) == 1 else results

    def raw(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        """From the inputs and a vector of the settings to every output, scratch memory too."""
        if tf.executing_eagerly():
            return self._for_any_shape(*tensors)
        return tf.compat.v1.get_default_graph().create_op(self.type, list(tensors)).outputs

    @functools.cached_property
    def _for_any_shape(self) -> Callable:
        specs = [tf.TensorSpec(None, dtype) for dtype in [*map(_dtype, self.signature.inputs), tf.int64]]
        traced = tf.function(self.raw, autograph=False).get_concrete_function(*specs)
        return lambda *tensors: traced(*map(tf.stop_gradient, tensors))


@functools.cache
def _family(name: str) -> dict[str, Op]:
    return {signature.name: Op(signature) for signature in library().load(name)}


def op(family: str, name: str) -> Op:
    """Waits for the family to be compiled, if it is not yet."""
    families_used.note(family)
    return _family(family)[name]
