"""How much memory a step will take, worked out from its trace before any of it has run."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from trainer.compilation import operations
from trainer.engine import flops
from trainer.internals import tf_private

# Their result is their first input's memory.
VIEWS = ("Reshape", "Identity", "StopGradient", "ExpandDims", "Squeeze", "EnsureShape", "Bitcast", "PreventGradient")
PAIRWISE_VIEWS = ("IdentityN", "XlaOptimizationBarrier")
HELD_ALREADY = ("Placeholder", "Const", "ReadVariableOp")
STORING = ("TensorListPushBack", "TensorListSetItem")


class Footprint(NamedTuple):
    """Of one replica, in bytes."""

    weights: int
    optimizer: int
    activations: int  # with the gradients, at the step's fullest

    def by_name(self) -> dict[str, int]:
        return self._asdict()

    def __str__(self) -> str:
        return ", ".join(f"{name} {size / 2**20:,.0f} MB" for name, size in self.by_name().items())


def size_of(tensor: tf.Tensor | tf.Variable) -> int:
    """A size that is only known when it runs counts as nothing."""
    return (tensor.shape.num_elements() or 0) * (
        tensor.dtype.size if tensor.dtype.is_numeric or tensor.dtype.is_bool else 0
    )


def all_results(graph: tf.Graph) -> int:
    """Together, as if none were ever freed."""
    ops = [op for op in graph.get_operations() if op.type not in VIEWS + PAIRWISE_VIEWS + HELD_ALREADY]
    return sum(size_of(one) for op in ops for one in op.outputs) + sum(map(_stored_by_turns, ops))


def peak(graph: tf.Graph) -> int:
    """If ops ran one at a time as they were traced, and each result were freed after its last reader."""
    order = list(_in_order(graph))
    owner: dict[int, int] = {}  # by each tensor's id, that of the tensor whose memory it is
    sizes, last_read = Counter[int](), dict[int, int]()
    for place, op in enumerate(order):
        last_read |= {owner[id(one)]: place for one in op.inputs}
        for result, source in zip(op.outputs, _sources(op), strict=True):
            owner[id(result)] = id(result) if source is None else owner[id(source)]
            if source is None and op.type not in HELD_ALREADY:
                sizes[id(result)], last_read[id(result)] = _own_size(result), place
    last_read |= {owner[id(one)]: len(order) for one in graph.outputs}
    freed = Counter[int]()
    for one, place in last_read.items():
        freed[place] += sizes[one]
    held = fullest = 0
    for place, op in enumerate(order):
        inside = max(map(peak, tf_private.called_graphs(op)), default=0) if op.type in operations.CALLERS else 0
        made = sum(sizes[id(one)] for one in op.outputs)
        fullest = max(fullest, held + max(made, inside + _stored_by_turns(op)))
        held += made - freed[place]
    return fullest


def _in_order(graph: tf.Graph) -> Iterator[tf.Operation]:
    """An op that was rerouted may read one that was traced after it."""
    running, done = operations.running(graph), set()
    pending = [op for op in reversed(graph.get_operations()) if op in running]
    while pending:
        if waited_for := [one.op for one in pending[-1].inputs if one.op not in done]:
            pending += waited_for
        elif (op := pending.pop()) not in done:
            done.add(op)
            yield op


def _sources(op: tf.Operation) -> list[tf.Tensor | None]:
    """For each result, the input whose memory it shares."""
    if op.type in VIEWS + PAIRWISE_VIEWS:
        return list(op.inputs)[: len(op.outputs)]
    if op.type in operations.LOOPS:
        body = max(tf_private.called_graphs(op), key=lambda graph: len(graph.outputs))
        handed_on = [
            out is given or (any(one is given for one in out.op.inputs) and out.op.type in VIEWS)
            for given, out in zip(body.inputs, body.outputs, strict=True)
        ]
        return [one if same else None for one, same in zip(op.inputs, handed_on, strict=True)]
    return [None] * len(op.outputs)


def _own_size(result: tf.Tensor) -> int:
    op = result.op
    if op.type in operations.LOOPS and result.dtype == tf.variant:
        return _stored_by_turns(op) // sum(one.dtype == tf.variant for one in op.outputs)
    if result.shape.is_fully_defined():
        return size_of(result)
    # Many a gradient loses its input's static shape, and a kernel's scratch memory is mostly a copy of one input.
    return max(map(size_of, op.inputs), default=0) // sum(not one.shape.is_fully_defined() for one in op.outputs)


def _stored_by_turns(op: tf.Operation) -> int:
    """What a loop keeps of all its turns, as its result or for its gradient."""
    graphs = tf_private.called_graphs(op) if op.type in operations.LOOPS else []
    stores = [one for graph in graphs for one in graph.get_operations() if one.type in STORING]
    return sum(size_of(one.inputs[-1]) for one in stores) * flops.turns(op) if stores else 0
