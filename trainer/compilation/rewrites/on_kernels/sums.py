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
            total, *rest = (tf.reshape(one, [-1]) for one in op.inputs)
            for first in range(0, len(rest), 2):
                total = bridge.op("activation", "add")(total, *[*rest[first:], None][:2])
            replace(op.outputs[0], tf.reshape(total, op.outputs[0].shape))


def _is_large_sum(op: tf.Operation) -> bool:
    if op.type not in ("AddV2", "AddN") or op.control_inputs or (total := op.outputs[0]).dtype != tf.float32:
        return False
    return (total.shape.num_elements() or 0) >= LEAST_FLOATS and all(one.shape == total.shape for one in op.inputs)
