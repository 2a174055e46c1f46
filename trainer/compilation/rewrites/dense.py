"""Dense and EinsumDense as one plain matrix product, whatever the input's rank, with a costly activation fused."""

from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target, recomputed
from trainer.compilation.rewrites.on_kernels.activation import activate, gelu_by_tanh
from trainer.compilation.rewrites.on_kernels.convolution import dense
from trainer.compilation.rewrites.products import project
from trainer.internals import hub_private, keras_private

# Keras spells these out in several ops.
COSTLY = (keras.activations.gelu, keras.activations.silu, keras.activations.mish)


def _gelu(x: tf.Tensor) -> tf.Tensor:
    """TensorFlow's own goes by erfc, which costs three times as much as erf."""
    wide = tf.cast(x, tf.float32)
    return tf.cast(wide * (0.5 + 0.5 * tf.math.erf(wide * 0.5**0.5)), x.dtype)


def _contracted_axes(layer: keras.Layer) -> int:
    """How many of the input's last axes meet the kernel's first, or 0 if the equation does anything else."""
    if isinstance(layer, keras.layers.Dense):
        return 1
    axes, outer = plain_product_axes(layer.equation), keras_private.own_kernel(layer).shape.as_list()
    has_whole_bias = layer.bias is None or layer.bias.shape.as_list() == outer[axes:]
    return axes if has_whole_bias and axes < len(outer) else 0


def plain_product_axes(equation: str) -> int:
    operands, _, output = equation.replace(" ", "").replace("...", "*").partition("->")
    x, _, kernel = operands.partition(",")
    axes = len(set(x) & set(kernel))
    is_plain = "*" not in kernel and len(set(x + kernel)) == len(x + kernel) - axes
    return axes if is_plain and axes and x[-axes:] == kernel[:axes] and output == x[:-axes] + kernel[axes:] else 0


def declines(layer: keras.Layer, target: Target) -> str | None:
    if not _contracted_axes(layer):
        return "its equation is no plain product"
    gains_as_matrix = (
        layer.lora_enabled or target.in_cpu_xla or target.kernels or (target.regions and layer.activation in COSTLY)
    )
    rank = len((layer.get_build_config() or {}).get("input_shape", ()))
    return "its input is a matrix already" if rank == 2 and not gains_as_matrix else None


def product(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None, target: Target, axes: int = 1) -> tf.Tensor:
    """Contracts the last `axes` of `x` with the first of `kernel`."""
    if target.has_kernel_for(x):
        return dense(x, kernel, bias, axes, bfloat16=target.bfloat16_products)
    return project(x, kernel, bias, target, axes)


def activated(x: tf.Tensor, function: Callable, target: Target) -> tf.Tensor:
    if target.has_kernel_for(x):
        return activate(x, function)
    if hub_private.is_gelu_by_tanh(function):
        return gelu_by_tanh(x) if target.in_xla else recomputed(gelu_by_tanh, target, x)
    cheaper = _gelu if function is keras.activations.gelu else function
    return recomputed(cheaper, target, x) if function in COSTLY and target.regions else cheaper(x)


def _with_frozen_kernel(layer: keras.Layer, x: tf.Tensor, target: Target, axes: int) -> tf.Tensor:
    """Nothing here needs the kernel's gradient: not the bias's, and not that of LoRA's two thin matrices."""
    bias_trains = layer.bias is not None and layer.bias.trainable
    y = product(x, keras_private.own_kernel(layer), None if bias_trains else layer.bias, target, axes)
    if layer.lora_enabled:
        thin = project(x, layer.lora_kernel_a, None, target, axes) * (layer.lora_alpha / layer.lora_rank)
        y += project(thin, layer.lora_kernel_b, None, target)
    return y + layer.bias if bias_trains else y


def call(
    layer: keras.Layer, target: Target, original: Callable, inputs: tf.Tensor, training: bool | None = None
) -> Nest:
    if not isinstance(inputs, tf.Tensor) or inputs.dtype != layer.compute_dtype:
        return NotImplemented
    axes, kernel = _contracted_axes(layer), keras_private.own_kernel(layer)
    if layer.lora_enabled or (layer.trainable_weights and not kernel.trainable):
        return activated(_with_frozen_kernel(layer, inputs, target, axes), layer.activation, target)
    if target.has_kernel_for(inputs) and layer.activation is keras.activations.relu:
        return dense(inputs, kernel, layer.bias, axes, relu=True, bfloat16=target.bfloat16_products)
    return activated(product(inputs, kernel, layer.bias, target, axes), layer.activation, target)


KINDS = (keras.layers.Dense, keras.layers.EinsumDense)
REWRITE = Rewrite("flat_dense", KINDS, declines, call, kernels=("convolution", "activation"))
