"""Dense and EinsumDense as one plain matrix product, whatever the input's rank, with a costly activation fused."""

from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target, recomputed
from trainer.compilation.rewrites.on_kernels.activation import activate
from trainer.compilation.rewrites.on_kernels.convolution import dense
from trainer.compilation.rewrites.products import project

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
    operands, output = layer.equation.replace(" ", "").replace("...", "*").split("->")
    x, kernel = operands.split(",")
    axes = len(set(x) & set(kernel))
    whole_bias = layer.bias is None or layer.bias.shape.as_list() == layer.kernel.shape[axes:].as_list()
    return axes if axes and x[-axes:] == kernel[:axes] and output == x[:-axes] + kernel[axes:] and whole_bias else 0


def declines(layer: keras.Layer, target: Target) -> str | None:
    if not _contracted_axes(layer):
        return "its equation is no plain product"
    gains_as_matrix = target.in_cpu_xla or target.kernels or (target.regions and layer.activation in COSTLY)
    rank = len((layer.get_build_config() or {}).get("input_shape", ()))
    return "its input is a matrix already" if rank == 2 and not gains_as_matrix else None


def call(
    layer: keras.Layer, target: Target, original: Callable, inputs: tf.Tensor, training: bool | None = None
) -> Nest:
    if not isinstance(inputs, tf.Tensor) or inputs.dtype != layer.compute_dtype:
        return NotImplemented
    if target.has_kernel_for(inputs):
        relu = layer.activation is keras.activations.relu
        outputs = dense(inputs, layer.kernel, layer.bias, _contracted_axes(layer), relu, target.bfloat16_products)
        return outputs if relu else activate(outputs, layer.activation)
    outputs = project(inputs, layer.kernel, layer.bias, target, _contracted_axes(layer))
    activation = _gelu if layer.activation is keras.activations.gelu else layer.activation
    if layer.activation in COSTLY and target.regions:
        return recomputed(activation, target, outputs)
    return activation(outputs)


KINDS = (keras.layers.Dense, keras.layers.EinsumDense)
REWRITE = Rewrite("flat_dense", KINDS, declines, call, kernels=("convolution", "activation"))
