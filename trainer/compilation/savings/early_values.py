"""Letting a tensor be computed before others that it was traced after, if it needs nothing of them but their shapes."""

import functools

import tensorflow as tf

from trainer.compilation.operations import reached
from trainer.compilation.preconditions import OF_SHAPES
from trainer.internals import tf_private


def detach(tensor: tf.Tensor, sources: list[tf.Tensor], stand_ins: list[tf.Tensor]) -> bool:
    """Has the shapes taken from the `stand_ins`. Returns False, with nothing changed, if the values are needed too."""
    later = reached([op for one in sources for op in one.consumers()], _readers)
    needed = reached([tensor.op], lambda op: _writers(op) if op in later and op.type not in OF_SHAPES else [])
    measuring = [op for op in needed & later if op.type in OF_SHAPES]
    computing = (needed & later) - set(measuring)
    to_copy = reached(measuring, lambda op: _writers(op) if op in later else []) & later
    by_source = dict(zip(map(id, sources), stand_ins, strict=True))
    reads_values = any(id(one) in by_source for one in (tensor, *(one for op in computing for one in op.inputs)))
    if reads_values or any(op.control_inputs or op.op_def.is_stateful for op in computing | to_copy):
        return False

    @functools.cache
    def copy(op: tf.Operation) -> tf.Operation:
        return op.graph.create_op(op.type, list(map(twin, op.inputs)), attrs=dict(op.node_def.attr))

    def twin(one: tf.Tensor) -> tf.Tensor:
        return by_source.get(id(one), copy(one.op).outputs[one.value_index] if one.op in later else one)

    for op in measuring:
        for place, one in enumerate(list(op.inputs)):
            tf_private.reroute(op, place, twin(one))
    return True


def _readers(op: tf.Operation) -> list[tf.Operation]:
    return [reader for one in op.outputs for reader in one.consumers()]


def _writers(op: tf.Operation) -> list[tf.Operation]:
    return [one.op for one in op.inputs]
