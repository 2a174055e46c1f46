"""A layer that only activates, in one pass with the batch normalisation and the residual sum before it."""

from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target, without_kernels
from trainer.compilation.rewrites.on_kernels.activation import activate, kind_of, with_slope

RELU_BY_MAXIMUM = {None: keras.activations.relu, 6: keras.activations.relu6}


def _function(layer: keras.Layer) -> Callable | None:
    if isinstance(layer, keras.layers.Activation):
        return layer.activation
    if isinstance(layer, keras.layers.LeakyReLU):
        return with_slope(layer.negative_slope)
    if layer.negative_slope:
        return None if layer.threshold or layer.max_value is not None else with_slope(layer.negative_slope)
    return None if layer.threshold else RELU_BY_MAXIMUM.get(layer.max_value)


def declines(layer: keras.Layer, target: Target) -> str | None:
    return without_kernels(layer, target) if kind_of(_function(layer)) else "it is no kind of ReLU, nor SiLU or GELU"


def call(layer: keras.Layer, target: Target, original: Callable, inputs: tf.Tensor) -> Nest:
    function = _function(layer)
    return activate(inputs, function) if function and target.has_kernel_for(inputs) else NotImplemented


KINDS = (keras.layers.Activation, keras.layers.ReLU, keras.layers.LeakyReLU)
REWRITE = Rewrite("fused_activation", KINDS, declines, call, kernels=("activation",))
