"""Walking the ops of a traced graph, with those in its branches, loops and functions."""

from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from trainer.internals import tf_private

LOOPS = ("While", "StatelessWhile")
CALLERS = (*LOOPS, "If", "StatelessIf", "Case", "StatelessCase", "PartitionedCall", "StatefulPartitionedCall")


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
