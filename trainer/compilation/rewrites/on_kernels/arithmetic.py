"""Large sums and products on our kernels: residuals, the gradients of a tensor that is used twice, and gates.

They belong to no layer, so they are replaced in the traced step. TensorFlow's own would wake a second pool of threads.
"""

import math

import tensorflow as tf

from trainer.compilation.rewrites.on_kernels.shortcuts import replace
from trainer.kernels import bridge

LEAST_FLOATS = 2**15  # with fewer, TensorFlow adds on one thread
LEAST_CHANNELS = 16  # of a product, so that its vectors are full


def move_to_kernels(graph: tf.Graph) -> None:
    """Call it once the step's gradients are taken."""
    for op in filter(_is_large, graph.get_operations()):
        result, inputs = op.outputs[0], list(op.inputs)
        with tf.name_scope(f"{op.name}/"), tf.device(op.device):
            if op.type != "Mul" and all(one.shape == result.shape for one in inputs):
                replace(result, _sum(inputs, op.name))
            elif op.type == "Mul" and (product := _product(result.shape, *inputs)) is not None:
                replace(result, product)


def _product(shape: tf.TensorShape, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor | None:
    """If one is shaped like the result, and the other too, but for ones in the axes just before the channels."""
    x, factors = (first, second) if first.shape == shape else (second, first)
    if x.shape != shape or not factors.shape.is_fully_defined() or shape[-1] < LEAST_CHANNELS:
        return None
    *own, channels = [1] * (shape.rank - factors.shape.rank) + factors.shape.as_list()
    while own and own[-1] == 1:
        own.pop()
    if channels != shape[-1] or own != shape.as_list()[: len(own)]:
        return None
    sets = math.prod(own)
    product = bridge.op("activation", "multiply")(tf.reshape(x, [sets, -1, channels]), tf.reshape(factors, [sets, -1]))
    return tf.reshape(product, shape)


def _sum(terms: list[tf.Tensor], name: str) -> tf.Tensor:
    for place, op in enumerate(one.op for one in terms if len(terms) > 1):
        # The sum itself made a table of some slices, as for a tied embedding. Adding them in place spares two tables.
        if op.type == "UnsortedSegmentSum" and op.name.startswith(f"{name}/") and op.inputs[1].shape.rank == 1:
            values, rows, _ = op.inputs
            return tf.tensor_scatter_nd_add(_sum(terms[:place] + terms[place + 1 :], name), rows[:, None], values)
    total, *rest = (tf.reshape(one, [-1]) for one in terms)
    for first in range(0, len(rest), 2):
        total = bridge.op("activation", "add")(total, *[*rest[first:], None][:2])
    return tf.reshape(total, terms[0].shape)


def _is_large(op: tf.Operation) -> bool:
    if op.type not in ("AddV2", "AddN", "Mul") or op.control_inputs:
        return False
    return op.outputs[0].dtype == tf.float32 and (op.outputs[0].shape.num_elements() or 0) >= LEAST_FLOATS
