"""Max pooling before the ReLU and bias that precede it. They commute, and pooling leaves less to work on."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import Rewrite, Setting

KINDS = (keras.layers.MaxPool1D, keras.layers.MaxPool2D, keras.layers.MaxPool3D)


def declines(layer: Any, _: Setting) -> str | None:
    return None if layer.data_format == "channels_last" else "its channels come first"


def _made_by(tensor: Any, *kinds: str) -> bool:
    # Inside a loop or a branch, an op of the enclosing graph is out of the tape's reach.
    inside = tf.is_symbolic_tensor(tensor) and tensor.graph is tf.compat.v1.get_default_graph()
    return inside and tensor.op.type in kinds


def call(layer: Any, _: Setting, own: Callable, inputs: Any) -> Any:
    """The ops that are stepped over stay in the graph, and are pruned unless something else reads them."""
    if not _made_by(inputs, "Relu"):
        return own(inputs)
    before = inputs.op.inputs[0]
    if _made_by(before, "AddV2", "BiasAdd"):
        product, bias = before.op.inputs
        per_channel = bias.shape.is_fully_defined() and bias.shape.num_elements() == bias.shape[-1:].num_elements()
        if per_channel and product.shape.as_list() == before.shape.as_list():
            return tf.nn.relu(own(product) + bias)
    return tf.nn.relu(own(before))


REWRITE = Rewrite("pool_first", KINDS, declines, call)
