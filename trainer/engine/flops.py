"""The arithmetic in a model's matrix products and convolutions."""

import math
from collections import Counter
from collections.abc import Iterator

import tensorflow as tf

from trainer.compilation.hazards import is_gradient
from trainer.compilation.operations import LOOPS, PRODUCTS, Found, walk

# The usual estimate of a step: the forward pass, and twice that for the gradients of inputs and weights.
PASSES_PER_STEP = 3

Counts = Counter[str]


def in_graph(graph: tf.Graph) -> Counts:
    """The FLOPs of its forward pass, by the op's type. What has no static shape is not counted."""
    counts = Counts()
    for found, count in by_op(graph):
        counts[found.op.type] += count
    return counts


def by_op(graph: tf.Graph) -> Iterator[tuple[Found, int]]:
    for found in walk(graph):
        op = found.op
        if op.type not in PRODUCTS or is_gradient(found.name):
            continue
        if all(tensor.shape.is_fully_defined() for tensor in (*op.inputs, *op.outputs)):
            repeats = math.prod(turns(caller) for caller in found.callers if caller.type in LOOPS)
            yield found, 2 * _terms_per_output(op) * op.outputs[0].shape.num_elements() * repeats


def turns(loop: tf.Operation) -> int:
    """A recurrent layer's loop takes its input as a list of time steps. Any loop's second input is its bound."""
    lists = [one.op.inputs[0].shape[0] for one in loop.inputs if one.op.type == "TensorListFromTensor"]
    return next(filter(None, lists), None) or max(int(tf.get_static_value(loop.inputs[1]) or 1), 1)


def _terms_per_output(op: tf.Operation) -> int:
    shapes = [tuple(tensor.shape) for tensor in op.inputs]
    if "MatMul" in op.type:
        return shapes[0][-2 if op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x") else -1]
    if "Conv" in op.type:
        return math.prod(shapes[1][:2] if op.type.startswith("Depthwise") else shapes[1][:-1])
    operands, output = op.get_attr("equation").decode().split("->")
    before, _, after = operands.split(",")[0].partition("...")
    sizes = shapes[0][: len(before)] + shapes[0][len(shapes[0]) - len(after) :]
    summed = [size for letter, size in zip(before + after, sizes, strict=True) if letter not in output]
    return math.prod(summed) if len(shapes) == 2 else 0
