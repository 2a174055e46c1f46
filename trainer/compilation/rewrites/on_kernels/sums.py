"""Large sums of tensors of one shape, on our kernel: a residual, or the gradients of a tensor that is used twice.

They belong to no layer, so they are replaced in the traced step. TensorFlow's own would wake a second pool of threads.
"""

import tensorflow as tf

from trainer.compilation.rewrites.on_kernels.shortcuts import replace
from trainer.kernels import bridge

LEAST_FLOATS = 2**15  # with fewer, TensorFlow adds on one thread


def move_to_kernels(graph: tf.Graph) -> None:
    """Call it once the step's gradients are taken."""
    for op in filter(_is_large_sum, graph.get_operations()):
        with tf.name_scope(f"{op.name}/"), tf.device(op.device):
            replace(op.outputs[0], _sum(list(op.inputs), op.name))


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


def _is_large_sum(op: tf.Operation) -> bool:
    if op.type not in ("AddV2", "AddN") or op.control_inputs or (total := op.outputs[0]).dtype != tf.float32:
        return False
    return (total.shape.num_elements() or 0) >= LEAST_FLOATS and all(one.shape == total.shape for one in op.inputs)
