"""GroupNormalization on batch normalisation's kernel, and so fused with a sum and an activation that follow it."""

from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target, without_kernels
from trainer.compilation.rewrites.batch_norm import scale_and_offset
from trainer.compilation.rewrites.on_kernels.batch_norm import group_norm


def declines(layer: keras.Layer, target: Target) -> str | None:
    last = layer.input_spec.ndim - 1
    return without_kernels(layer, target) if layer.axis in (-1, last) else "its channels are not last"


def call(layer: keras.Layer, target: Target, original: Callable, inputs: tf.Tensor) -> Nest:
    if not target.has_kernel_for(inputs):
        return NotImplemented
    return group_norm(inputs, *scale_and_offset(layer, inputs.shape[-1]), layer.epsilon, layer.groups)


REWRITE = Rewrite("fused_group_norm", (keras.layers.GroupNormalization,), declines, call, kernels=("batch_norm",))
