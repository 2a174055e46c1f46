"""The calls of `keras.ops` in a layer that is not Keras's own: attention, products with a weight, GELU and SiLU."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites import dense
from trainer.compilation.rewrites.attention_forms import attention
from trainer.compilation.rewrites.base import AsWritten, Rewrite, Target, code_of
from trainer.compilation.rewrites.on_kernels.activation import gelu_by_tanh
from trainer.compilation.rewrites.on_kernels.attention import Weighting
from trainer.internals import keras_private
from trainer.internals.patching import patched
from trainer.models.hooks import is_users

ATTENTION = "dot_product_attention"
OTHERS = {"einsum", "matmul", "gelu", "silu", "swish"}
NOT_RUN_IN_A_STEP = ("__init__", "build")


@dataclass
class Call:
    """Of a layer whose ops are being replaced."""

    target: Target
    has_replaced: bool = False


_current = ContextVar[Call | None]("call", default=None)  # replicas may be traced in threads


@functools.cache
def _names_in(kind: type) -> frozenset[str]:
    """That the methods of a class mention, so that no other layer has to be run for a check."""
    owners = [one for one in kind.__mro__ if not one.__module__.startswith("keras.")]
    methods = [method for one in owners for name, method in vars(one).items() if name not in NOT_RUN_IN_A_STEP]
    return frozenset(name for code in filter(None, map(code_of, methods)) for name in code.co_names)


def ops_of(layer: keras.Layer) -> frozenset[str]:
    names = _names_in(layer.__class__) if is_users(layer) else frozenset()
    if "activation" in names:
        names |= {getattr(vars(layer).get("activation"), "__name__", "")}
    return names & {ATTENTION, *OTHERS}


def declines(layer: keras.Layer, target: Target) -> str | None:
    gains = target.kernels or (ATTENTION in ops_of(layer) and (target.blockwise_attention or not target.in_xla))
    return None if gains else "it needs compile.kernels"


def call(layer: keras.Layer, target: Target, original: Callable, *given: Nest, **named: Nest) -> Nest:
    with _current.set(own := Call(target)):
        result = original(*given, **named)
    return result if own.has_replaced else AsWritten(result)


def _attention(
    target: Target,
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    mask: tf.Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    **others: object,
) -> Nest:
    inputs = (query, key, value)
    is_alike = all(isinstance(x, tf.Tensor) and x.shape.rank == 4 and x.dtype == query.dtype for x in inputs)
    if not is_alike or any(one is not None and one is not False for one in others.values()):
        return NotImplemented
    if not (mask is None or (isinstance(mask, tf.Tensor) and mask.dtype == tf.bool)):
        return NotImplemented
    scale = query.shape[-1] ** -0.5 if scale is None and query.shape[-1] else scale
    is_known = isinstance(scale, float | int) and scale > 0
    return attention(target, Weighting(float(scale or 0), mask, is_causal), *inputs) if is_known else NotImplemented


def _product(target: Target, x: Nest, weight: Nest, axes: int) -> Nest:
    if not (axes and target.has_kernel_for(x) and isinstance(weight, tf.Tensor | keras.Variable)):
        return NotImplemented
    weight = tf.convert_to_tensor(weight)
    is_whole = weight.dtype == tf.float32 and weight.shape.is_fully_defined() and weight.shape.num_elements()
    fits = is_whole and weight.shape.rank > axes and x.shape[-axes:] == weight.shape[:axes]
    return dense.product(x, weight, None, target, axes) if fits else NotImplemented


def _einsum(target: Target, subscripts: str, *operands: Nest, **options: object) -> Nest:
    if options or len(operands) != 2:
        return NotImplemented
    return _product(target, operands[0], operands[1], dense.plain_product_axes(subscripts))


def _matmul(target: Target, x1: Nest, x2: Nest) -> Nest:
    return _product(target, x1, x2, int(len(getattr(x2, "shape", ())) == 2))


def _gelu(target: Target, x: Nest, approximate: bool = True) -> Nest:
    function = gelu_by_tanh if approximate else keras.activations.gelu
    return dense.activated(x, function, target) if target.has_kernel_for(x) else NotImplemented


def _silu(target: Target, x: Nest) -> Nest:
    return dense.activated(x, keras.activations.silu, target) if target.has_kernel_for(x) else NotImplemented


def _hook(ours: Callable, stock: Callable, *given: Nest, **named: Nest) -> Nest:
    if own := _current.get():
        with _current.set(None):
            result = ours(own.target, *given, **named)
        if result is not NotImplemented:
            own.has_replaced = True
            return result
    return stock(*given, **named)


@contextmanager
def hooked() -> Iterator[None]:
    """Outside the layers that this rewrite fits, the ops stay Keras's."""
    forms: list[tuple[object, dict[str, Callable]]] = [
        (keras_private.backend_nn, {ATTENTION: _attention, "gelu": _gelu, "silu": _silu}),
        (keras_private.backend_numpy, {"einsum": _einsum, "matmul": _matmul}),
    ]
    with ExitStack() as stack:
        for module, by_name in forms:
            hooks = {name: functools.partial(_hook, ours, getattr(module, name)) for name, ours in by_name.items()}
            stack.enter_context(patched(module, **hooks))
        yield


REWRITE = Rewrite(
    "keras_ops",
    (),
    declines,
    call,
    kernels=("attention", "convolution", "activation"),
    other_kind=lambda layer: type(layer) if ops_of(layer) else None,
)
