"""A digest of what a graph computes, which is the same in every process that traces the same code."""

import hashlib

import tensorflow as tf

from trainer.compilation.hazards import UPDATE_SCOPE
from trainer.compilation.operations import CALLERS
from trainer.devices import on_host
from trainer.internals import tf_private

REVISION = 1  # raise it when a model's digest changes, so that stored ones are no longer compared
# These hold a name or a number that depends on what else the process has done.
INCIDENTAL = ("token", "shared_name", "container", "config_proto", "config", "seed", "seed2", "tensor_name")


def of_graph(graph: tf.Graph) -> str:
    """Of its outputs and its stateful ops, each by all that leads to it. Names and texts do not count.

    The update is left out: the optimizer is described by its settings, some of which may change on resuming.
    """
    captured = {inside.op: outside for outside, inside in graph.captures}
    places = {tensor.op: place for place, tensor in enumerate(graph.inputs)}
    digests: dict[tf.Operation, bytes] = {}
    effects = []
    for op in graph.get_operations():
        if op.name.startswith(f"{UPDATE_SCOPE}/"):
            continue
        parts = [op.type, places.get(op), [(digests.get(one.op), one.value_index) for one in op.inputs]]
        digest = hashlib.sha256(repr(parts).encode())
        for value in (*_attributes(op), _contents(captured.get(op))):
            digest.update(value)
        digests[op] = digest.digest()
        if op.op_def.is_stateful:
            effects.append(digests[op])
    outputs = [digests.get(tensor.op, b"") for tensor in graph.outputs]
    return hashlib.sha256(b"".join([*outputs, *effects])).hexdigest()[:16]


def _attributes(op: tf.Operation) -> list[bytes]:
    if op.type == "Const" and op.outputs[0].dtype == tf.string:
        return []
    if op.type in CALLERS:
        return sorted(of_graph(called).encode() for called in tf_private.called_graphs(op))
    kept = [(name, value) for name, value in op.node_def.attr.items() if name[0] != "_" and name not in INCIDENTAL]
    return sorted(name.encode() + value.SerializeToString() for name, value in kept if not value.HasField("func"))


def _contents(tensor: tf.Tensor | None) -> bytes:
    """Of a constant that the graph took from outside."""
    if tensor is None or tf.is_symbolic_tensor(tensor) or tensor.dtype in (tf.resource, tf.variant):
        return b""
    with on_host():
        return tf.fingerprint(tf.reshape(tensor, [1, -1])).numpy().tobytes()
