"""What TensorFlow's CPU kernels check before they compute, and XLA or a GPU does not.

For an index out of range, XLA reads the nearest row and a GPU gives zeros. So the step computes each check as a flag.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer.errors import Diverged
from trainer.internals import tf_private

DIVISIONS = ("FloorDiv", "FloorMod", "TruncateDiv", "TruncateMod", "Div", "Mod")
OF_SHAPES = ("Shape", "ShapeN", "Rank", "Size")
BAD_INDEX = "an index is out of range"


class Precondition(NamedTuple):
    fault: str
    holds: Callable[[], tf.Tensor] | None  # makes the ops of the flag; None where the op alone can tell
    on_gpu: bool = False  # whether a GPU's own kernel checks it too


class FailedCheck(Diverged, tf.errors.InvalidArgumentError):
    """What a graph on a CPU would have raised. As with any batch that cannot be trained on, it made no update."""

    def __init__(self, message: str) -> None:
        tf.errors.InvalidArgumentError.__init__(self, None, None, message)


def of(op: tf.Operation) -> Precondition | None:
    kind, inputs = op.type, op.inputs
    if kind == "Assert" or is_guarded_assert(op):
        return Precondition(f"an assertion failed{_message_of(op)}", lambda: tf.reduce_all(inputs[0]), on_gpu=True)
    if kind in ("CheckNumerics", "CheckNumericsV2"):
        fault = f"a tensor is not finite ({op.get_attr('message').decode()})"
        return Precondition(fault, lambda: tf.reduce_all(tf.math.is_finite(inputs[0])), on_gpu=True)
    if kind in DIVISIONS and inputs[1].dtype.is_integer and depends_on_data(inputs[1]):
        return Precondition("an integer is divided by zero", lambda: tf.reduce_all(tf.not_equal(inputs[1], 0)), True)
    if kind == "Pow" and inputs[1].dtype.is_integer and depends_on_data(inputs[1]):
        return Precondition("an integer has a negative power", lambda: tf.reduce_all(inputs[1] >= 0), on_gpu=True)
    if kind == "SparseSoftmaxCrossEntropyWithLogits":
        return Precondition("a label is out of range", lambda: _within(inputs[1], _shape(inputs[0])[-1]))
    if kind in ("Cholesky", "MatrixInverse", "MatrixSolve"):
        return Precondition("a matrix is singular", lambda: tf.reduce_all(tf.math.is_finite(op.outputs[0])), True)
    if kind == "Slice" or (kind == "StridedSlice" and op.get_attr("shrink_axis_mask")):
        return Precondition(BAD_INDEX, None, on_gpu=True) if depends_on_data(inputs[1]) else None
    return _of_indices(op)


def _of_indices(op: tf.Operation) -> Precondition | None:
    kind, inputs = op.type, op.inputs
    if kind == "ScatterNd":
        indices, holds = inputs[0], lambda: _within_each(inputs[0], inputs[2])
    elif kind in ("GatherNd", "ResourceGatherNd") or kind.startswith(("TensorScatter", "ResourceScatterNd")):
        indices, holds = inputs[1], lambda: _within_each(inputs[1], _shape(inputs[0]))
    elif kind == "GatherV2":
        indices, holds = inputs[1], lambda: _within(inputs[1], _shape(inputs[0])[inputs[2]])
    elif kind == "ResourceGather":
        indices, holds = inputs[1], lambda: _within(inputs[1], _shape(inputs[0])[op.get_attr("batch_dims")])
    elif kind.startswith("ResourceScatter"):
        indices, holds = inputs[1], lambda: _within(inputs[1], _shape(inputs[0])[0])
    elif kind.startswith("UnsortedSegment"):  # which drops a row whose id is negative
        indices, holds = inputs[1], lambda: _within(tf.maximum(inputs[1], 0), inputs[2])
    else:
        return None
    # Picking from a shape is common, and XLA does that while it compiles.
    is_of_a_shape = inputs[0].dtype.is_integer and not depends_on_data(indices)
    return None if is_of_a_shape else Precondition(BAD_INDEX, holds)


def is_guarded_assert(op: tf.Operation) -> bool:
    """TensorFlow puts most assertions in a branch, whose condition is theirs."""
    return op.type == "If" and op.name.rpartition("/")[2].startswith("AssertGuard")


def _message_of(op: tf.Operation) -> str:
    graphs = tf_private.called_graphs(op) if op.type == "If" else []
    asserts = [inner for graph in graphs for inner in graph.get_operations() if inner.type == "Assert"] or [op]
    texts = [np.asarray(tf.get_static_value(one)).tolist() for one in asserts[0].inputs[1:] if one.dtype == tf.string]
    text = next((one.decode(errors="replace").strip() for one in texts if isinstance(one, bytes) and one.strip()), "")
    return f" ({text})" if text else ""


def depends_on_data(tensor: tf.Tensor) -> bool:
    """On the values of an input or a variable, and not on constants and shapes alone."""
    pending, seen = [tensor.op], set()
    while pending:
        op = pending.pop()
        if op.type == "Placeholder" or op.op_def.is_stateful:
            return True
        if op not in seen and op.type not in OF_SHAPES:
            seen.add(op)
            pending += [one.op for one in op.inputs]
    return False


def _shape(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.dtype != tf.resource:
        return tf.shape(tensor, tf.int64)
    shape = tf_private.variable_shape(tensor)
    if shape.is_fully_defined():
        return tf.constant(shape.as_list(), tf.int64)
    return tf.raw_ops.VariableShape(input=tensor, out_type=tf.int64)


def _within(indices: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    # Beside a GPU, TensorFlow does its int32 arithmetic on the host.
    indices = tf.cast(indices, tf.int64)
    return tf.reduce_all((indices >= 0) & (indices < tf.cast(limit, tf.int64)))


def _within_each(indices: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    return _within(indices, shape[: tf.shape(indices)[-1]])
