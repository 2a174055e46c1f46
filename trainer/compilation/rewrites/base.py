"""What a rewrite is, and the means that several of them share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from trainer import private
from trainer.compilation.plan import Plan


@dataclass(frozen=True)
class Setting:
    device: str  # CPU, GPU or TPU
    in_xla: bool = False  # the whole model is being compiled by XLA
    regions: bool = False  # it is not, but parts of it may be
    bfloat16_products: bool = False

    @property
    def in_cpu_xla(self) -> bool:
        return self.in_xla and self.device == "CPU"

    @staticmethod
    def of(plan: Plan, device: str, batch_spec: Any = None) -> "Setting":
        # XLA would compile each region anew for every length of a sequence.
        regions = plan.xla_reach == "update" and has_steady_shapes(batch_spec)
        return Setting(device, plan.model_in_xla, regions, plan.precision == "bfloat16_products")


def has_steady_shapes(batch_spec: Any) -> bool:
    return all(spec.shape[1:].is_fully_defined() for spec in tf.nest.flatten(batch_spec) if spec is not None)


@dataclass(frozen=True)
class Rewrite:
    """Replaces one method of the layers that it fits, while they are traced."""

    name: str
    kinds: tuple[type, ...]  # exactly these: a subclass may have changed anything
    declines: Callable[[Any, Setting], str | None]  # why it leaves a layer alone
    # Called with the layer, the setting, the layer's own method to fall back on, and that method's arguments.
    replacement: Callable[..., Any]
    method: str = "call"


def is_plain(layer: keras.Layer) -> bool:
    """Quantised, LoRA and float64 layers keep their own arithmetic."""
    return (
        layer.variable_dtype == "float32" and not layer.quantization_mode and not getattr(layer, "lora_enabled", False)
    )


def region(function: Callable, setting: Setting) -> Callable:
    """`function` of tensors as an XLA program of its own, where the plan has such regions."""
    if not setting.regions:
        return function
    return lambda *tensors: _compiled(function, tuple(tf.TensorSpec(x.shape, x.dtype) for x in tensors))(*tensors)


@functools.lru_cache(maxsize=256)
def _compiled(function: Callable, specs: tuple[tf.TensorSpec, ...]) -> Any:
    """Layers of the same kind and shape share one program."""
    return tf.function(function, jit_compile=True, autograph=False).get_concrete_function(*specs)


def with_gradient(forward: Callable, backward: Callable, plain: Callable, *inputs: tf.Tensor) -> Any:
    """`forward(*inputs)` gives outputs and values to keep, and `backward(*inputs, *kept, *slopes)` the gradients.

    What `forward` keeps is constant to a tape, so a gradient of the gradient is taken through `plain` instead.
    """

    @private.custom_gradient
    def differentiable(*inputs: tf.Tensor) -> tuple[Any, Callable]:
        # A tape that watched the inputs would make a region store every step of its own gradient.
        outputs, kept = forward(*map(tf.stop_gradient, inputs))

        def gradient(*slopes: tf.Tensor) -> Any:
            slopes = tuple(map(tf.convert_to_tensor, slopes))
            if not private.tape_is_recording():
                return backward(*inputs, *kept, *slopes)
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                again = plain(*inputs)
            return tape.gradient(tf.nest.flatten(again), list(inputs), list(slopes), tf.UnconnectedGradients.ZERO)

        return outputs, gradient

    return differentiable(*map(tf.convert_to_tensor, inputs))


@functools.lru_cache(maxsize=256)
def _recomputing(function: Callable, count: int) -> Callable:
    def backward(*tensors: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(tensors[:count])
            output = function(*tensors[:count])
        return tape.gradient(output, list(tensors[:count]), tensors[count], tf.UnconnectedGradients.ZERO)

    return backward


def recomputed(function: Callable, setting: Setting, *inputs: tf.Tensor) -> tf.Tensor:
    """A region whose backward pass computes the forward one again, which is cheaper than storing its steps."""
    backward = region(_recomputing(function, len(inputs)), setting)
    return with_gradient(lambda *given: (region(function, setting)(*given), ()), backward, function, *inputs)
