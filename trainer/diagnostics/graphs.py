"""What is in a traced graph, and what each of Grappler's passes does to it."""

import re
from collections import Counter
from dataclasses import dataclass, fields

import tensorflow as tf

from trainer.compilation.blockers import layer_of
from trainer.config.schema import Grappler
from trainer.internals import tf_private

# Our name for each pass, with the optimisers that Grappler runs for it, in its order.
PASSES = {
    "pruning": ["pruning", "dependency"],
    "common_subexpressions": ["common_subgraph_elimination"],
    "constant_folding": ["constfold"],
    "arithmetic_optimization": ["arithmetic"],
    "remapping": ["remap"],
}
BOOKKEEPING = ("Const", "Identity", "NoOp", "Placeholder", "ReadVariableOp", "IdentityN")
CONTROL_FLOW = {"If": "if", "StatelessIf": "if", "While": "loop", "StatelessWhile": "loop"}


def parts(graph: tf.compat.v1.GraphDef) -> dict[str, int]:
    def part(name: str) -> str:
        scopes = re.sub(r"_\d+/", "/", name).split("/")[:-1]
        known = {"gradient_tape": "gradient", "gradients": "gradient", "update": "update", "metrics": "metrics"}
        return next((known[scope] for scope in scopes if scope in known), "forward" if scopes else "other")

    counts = Counter(part(node.name) for node in graph.node)
    # A function's nodes count towards the part that calls it.
    library = {function.signature.name: function.node_def for function in graph.library.function}

    def size(node: tf.compat.v1.NodeDef) -> int:
        called = [library.get(attribute.func.name, ()) for attribute in node.attr.values()]
        return sum(1 + size(inner) for body in called for inner in body)

    for node in graph.node:
        inner = [n.name for a in node.attr.values() for n in library.get(a.func.name, ())]
        counts["update" if any(name.startswith("update/") for name in inner) else part(node.name)] += size(node)
    return {name: counts[name] for name in ("forward", "gradient", "update", "metrics", "other")}


def control_flow(graph: tf.compat.v1.GraphDef, layers: set[str]) -> list[str]:
    """The branches and loops of the forward pass, by layer."""
    forward = [node for node in graph.node if node.op in CONTROL_FLOW and "gradient" not in node.name]
    found = [(CONTROL_FLOW[node.op], layer_of(node.name, layers), node.name) for node in forward]
    places = [f"{kind} in {layer or 'the loss'}" for kind, layer, name in found if layer or "compile_loss" in name]
    return list(dict.fromkeys(places))


@dataclass
class PassResult:
    name: str
    nodes: int | None  # afterwards; None if the plan switches the pass off
    removed: dict[str, int]  # by op
    added: dict[str, int]
    layers: list[str]  # that lost ops


def grappler(graph: tf.Graph, device: str, switches: dict[str, bool], layers: set[str]) -> list[PassResult]:
    """Runs the passes one after another, each on what the one before left."""
    meta = tf.compat.v1.train.export_meta_graph(graph_def=graph.as_graph_def(add_shapes=True), graph=graph)
    kept = [tensor.op for tensor in graph.outputs] + list(graph.control_outputs)
    meta.collection_def["train_op"].node_list.value.extend(op.name for op in kept)
    for node in meta.graph_def.node:
        # Fusions depend on where an op runs.
        node.device = node.device or f"/device:{device}:0"
    results = []
    for name, optimisers in PASSES.items():
        if switches.get(name) is False:
            results.append(PassResult(name, None, {}, {}, []))
            continue
        config = tf_private.session_config(dict.fromkeys([field.name for field in fields(Grappler)], True))
        config.graph_options.rewrite_options.optimizers.extend(optimisers)
        config.graph_options.rewrite_options.min_graph_nodes = -1
        before, after = meta.graph_def, tf_private.optimize_graph(config, meta)
        ops_before, ops_after = (Counter(map(_label, one.node)) for one in (before, after))
        left = {(node.name, node.op) for node in after.node}
        gone = [node for node in before.node if (node.name, node.op) not in left and node.op not in BOOKKEEPING]
        touched = Counter(filter(None, (layer_of(node.name, layers) for node in gone)))
        removed, added = ((a - b).most_common() for a, b in ((ops_before, ops_after), (ops_after, ops_before)))
        nodes = len(after.node)
        results.append(
            PassResult(name, nodes, dict(removed), dict(added), [layer for layer, _ in touched.most_common()])
        )
        meta.graph_def.CopyFrom(after)
    return results


def _label(node: tf.compat.v1.NodeDef) -> str:
    fused = [op.decode() for op in node.attr["fused_ops"].list.s] if "fused_ops" in node.attr else []
    return f"{node.op}({'+'.join(fused)})" if fused else node.op
