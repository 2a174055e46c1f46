"""Walking the ops of a traced graph, with those in its branches, loops and functions."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf

from trainer.internals import tf_private

LOOPS = ("While", "StatelessWhile")
CALLERS = (*LOOPS, "If", "StatelessIf", "Case", "StatelessCase", "PartitionedCall", "StatefulPartitionedCall")
PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "Einsum")
READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")


class Found(NamedTuple):
    op: tf.Operation
    callers: tuple[tf.Operation, ...]  # that it is inside of, from the outermost

    @property
    def name(self) -> str:
        """With the name scopes of all of them."""
        return "/".join(op.name for op in (*self.callers, self.op))


def walk(graph: tf.Graph, callers: tuple[tf.Operation, ...] = ()) -> Iterator[Found]:
    for op in graph.get_operations():
        yield Found(op, callers)
        for called in tf_private.called_graphs(op) if op.type in CALLERS else ():
            yield from walk(called, (*callers, op))


def reached(start: Iterable[tf.Operation], next_ones: Callable[[tf.Operation], list]) -> set[tf.Operation]:
    found, pending = set(), list(start)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += next_ones(op)
    return found


def running(graph: tf.Graph) -> set[tf.Operation]:
    """The ops that its results or its effects need. TensorFlow prunes the others."""
    effects = [op for op in graph.get_operations() if op.op_def.is_stateful and op.type not in READS]
    return reached([*effects, *(one.op for one in graph.outputs)], lambda op: [one.op for one in op.inputs])
