"""What a trace knows of an op's sizes. Where it knows them all, the op reads its inputs in any shape.

The ops that only reshape between two kernels are then left unread, and TensorFlow drops them. In a small model they are
most of the graph.
"""

from typing import Any

import tensorflow as tf

from trainer.kernels.signature import Signature

SAME_ELEMENTS = {"Reshape", "EnsureShape", "ExpandDims", "Squeeze", "StopGradient", "IdentityN"}


def sizes(signature: Signature, shapes: list[tf.TensorShape | None], settings: dict[str, Any]) -> tuple[dict, bool]:
    """Those that are known, and whether that is every size, with all inputs in agreement. None is an input left out."""
    known = {name: value for name, value in settings.items() if name in signature.settings and not tf.is_tensor(value)}
    agree = True
    for declared, shape in zip(signature.inputs, shapes, strict=True):
        if shape is None or declared.is_variable:
            continue
        if shape.rank != len(declared.axes):
            agree = False
            continue
        for axis, size in zip(declared.axes, shape, strict=True):
            agree &= size is not None and known.setdefault(axis, size) == size
    return known, agree and known.keys() == set(signature.given_sizes)


def before_reshaping(tensor: tf.Tensor) -> tf.Tensor:
    """The first tensor with these very elements. No op is passed over that waits for another, or that could fail."""
    while tf.is_symbolic_tensor(tensor) and tensor.op.type in SAME_ELEMENTS and not tensor.op.control_inputs:
        source = tensor.op.inputs[tensor.value_index]
        if not source.shape.is_fully_defined():
            break
        tensor = source
    return tensor


def shaped(output: tf.Tensor, shape: list[int | None]) -> tf.Tensor:
    """The C API cannot infer a shape, and Grappler forgets one that is merely set."""
    output.set_shape(shape)
    return tf.ensure_shape(output, shape)
