"""What a rewrite is, and the means that several of them share."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.plan import Plan, Precision
from trainer.data.batches import leaves_of
from trainer.internals import tf_private


@dataclass(frozen=True)
class Target:
    """What a rewritten layer will run on, and so which form it should take."""

    device: str  # CPU, GPU or TPU
    in_xla: bool = False  # the whole model is being compiled by XLA
    regions: bool = False  # it is not, but parts of it may be
    bfloat16_products: bool = False
    float32_draws: bool = False  # the plan lowers a float32 model, whose random draws must stay what they were
    kernels: bool = False  # our own may run
    all_float32: bool = False  # the plan makes every layer that, whatever its own policy
    blockwise_attention: bool = False

    def has_kernel_for(self, x: Nest) -> bool:
        is_float32 = self.kernels and isinstance(x, tf.Tensor) and x.dtype == tf.float32
        return bool(is_float32 and x.shape.rank and x.shape[-1])

    @property
    def in_cpu_xla(self) -> bool:
        return self.in_xla and self.device == "CPU"

    @staticmethod
    def of(plan: Plan, device: str, steady_shapes: bool = True) -> Target:
        # XLA would compile each region anew for every length of a sequence.
        regions = plan.has_regions and steady_shapes
        bfloat16_products = plan.precision is Precision.BFLOAT16_PRODUCTS
        all_float32 = plan.precision is not None and plan.precision.policy == "float32"
        return Target(
            device,
            plan.model_in_xla,
            regions,
            bfloat16_products,
            kernels=plan.kernels,
            all_float32=all_float32,
            blockwise_attention=plan.savings.blockwise_attention,
        )


def targets_of(layers: Iterable[keras.Layer], target: Target, exact: Iterable[keras.Layer]) -> list[Target]:
    """One for each layer. Those among `exact` keep float32 products."""
    kept, in_float32 = set(map(id, exact)), replace(target, bfloat16_products=False)
    return [in_float32 if id(layer) in kept else target for layer in layers]


def has_steady_shapes(batch_spec: Nest) -> bool:
    return all(spec.shape[1:].is_fully_defined() for spec in leaves_of(batch_spec))


@dataclass(frozen=True)
class Rewrite:
    """Replaces one method of the layers that it fits, while they are traced."""

    name: str
    kinds: tuple[type, ...]
    declines: Callable[[keras.Layer, Target], str | None]  # why it leaves a layer alone
    # Called with the layer, the target, the original method and its arguments. For arguments that it does not
    # implement, it returns `NotImplemented`, and the original runs.
    replacement: Callable[..., Any]
    method: str = "call"
    # For one that looks at the ops before its layer: makes such ops on top of a plain input, so that it can be checked.
    upstream: Callable[[tf.Tensor], tf.Tensor] | None = None
    kernels: tuple[str, ...] = ()  # the families that it may use
    # For layers of no kind that can be imported here: the class that it takes such a layer for, if any.
    other_kind: Callable[[keras.Layer], type | None] = lambda layer: None

    def kind_of(self, layer: keras.Layer) -> type | None:
        return next((kind for kind in type(layer).__mro__ if kind in self.kinds), None) or self.other_kind(layer)


class AsWritten(NamedTuple):
    """What a replacement returns if it ran the original, and found nothing in it to replace."""

    result: Nest


def without_kernels(layer: keras.Layer, target: Target) -> str | None:
    """Why a rewrite that has no other form leaves a layer alone."""
    if layer.compute_dtype != "float32" and not target.all_float32:
        return "its kernel is for float32"
    return None if target.kernels else "it needs compile.kernels"


def made_by(tensor: tf.Tensor, *kinds: str) -> bool:
    # Inside a loop or a branch, an op of the enclosing graph is out of the tape's reach.
    inside = tf.is_symbolic_tensor(tensor) and tensor.graph is tf.compat.v1.get_default_graph()
    return inside and tensor.op.type in kinds


def is_plain(layer: keras.Layer) -> bool:
    """Quantised and float64 layers keep their own arithmetic."""
    return layer.variable_dtype == "float32" and not layer.quantization_mode


def changed_by_subclass(layer: keras.Layer, kind: type, method: str) -> str | None:
    """The first of `kind`'s methods that the layer has its own form of, among `method` and those that it leads to."""
    owners = [layer, *(one for one in type(layer).__mro__ if one not in kind.__mro__)]
    return next((name for name in _methods_behind(kind, method) if any(name in vars(one) for one in owners)), None)


@functools.cache
def _methods_behind(kind: type, method: str) -> list[str]:
    found = [method]
    for name in found:
        for code in filter(None, (code_of(vars(owner).get(name)) for owner in kind.__mro__)):
            found += [
                one for one in code.co_names if one not in found and code_of(inspect.getattr_static(kind, one, None))
            ]
    return found


def code_of(attribute: object) -> types.CodeType | None:
    """Of a method or a property."""
    function = attribute.fget if isinstance(attribute, property) else attribute
    return inspect.unwrap(function).__code__ if inspect.isfunction(function) else None


def after(signals: Sequence[tf.Tensor], tensors: list[tf.Tensor], in_xla: bool) -> list[tf.Tensor]:
    """`tensors`, as late as `signals`. What they give again is neither run early nor merged with its twin."""
    if in_xla:
        return tf_private.xla_barriers([*tensors, *signals])[: len(tensors)]
    with tf.control_dependencies(signals):
        return [tf.identity(one) for one in tensors]


def region(function: Callable, target: Target) -> Callable:
    """`function` of tensors as an XLA program of its own, where the plan has such regions."""
    if not target.regions:
        return function
    return lambda *tensors: _compiled(function, tuple(tf.TensorSpec(x.shape, x.dtype) for x in tensors))(*tensors)


@functools.lru_cache(maxsize=256)
def _compiled(function: Callable, specs: tuple[tf.TensorSpec, ...]) -> Callable:
    """Layers of the same kind and shape share one program."""
    return tf.function(function, jit_compile=True, autograph=False).get_concrete_function(*specs)


def with_gradient(forward: Callable, backward: Callable, plain: Callable, *inputs: tf.Tensor) -> Nest:
    """`forward(*inputs)` gives outputs and values to keep, and `backward(*inputs, *kept, *grads)` the gradients.

    What `forward` keeps is constant to a tape, so a gradient of the gradient is taken through `plain` instead.
    """

    scope = tf.get_current_name_scope()

    @tf_private.custom_gradient
    def differentiable(*inputs: tf.Tensor) -> tuple[Nest, Callable]:
        # A tape that watched the inputs would make a region store every step of its own gradient.
        outputs, kept = forward(*map(tf.stop_gradient, inputs))

        def gradient(*grads: tf.Tensor) -> Nest:
            grads = tuple(map(tf.convert_to_tensor, grads))
            if not tf_private.tape_is_recording():
                with tf.name_scope(f"gradient_tape/{scope}/".replace("//", "/")):  # as a stock op's, for profiles
                    return backward(*inputs, *kept, *grads)
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                again = plain(*inputs)
            return tape.gradient(tf.nest.flatten(again), list(inputs), list(grads), tf.UnconnectedGradients.ZERO)

        return outputs, gradient

    return differentiable(*map(tf.convert_to_tensor, inputs))


@functools.lru_cache(maxsize=256)
def _recomputing(function: Callable, count: int) -> Callable:
    def backward(*tensors: tf.Tensor) -> Nest:
        with tf.GradientTape() as tape:
            tape.watch(tensors[:count])
            output = function(*tensors[:count])
        return tape.gradient(output, list(tensors[:count]), tensors[count], tf.UnconnectedGradients.ZERO)

    return backward


def recomputed(function: Callable, target: Target, *inputs: tf.Tensor) -> tf.Tensor:
    """A function whose backward pass computes the forward one again, which is cheaper than storing its steps."""

    def backward(*tensors: tf.Tensor) -> Nest:
        *given, grad = tensors
        given = given if target.regions else after([grad], given, target.in_xla)
        return region(_recomputing(function, len(inputs)), target)(*given, grad)

    return with_gradient(lambda *given: (region(function, target)(*given), ()), backward, function, *inputs)
