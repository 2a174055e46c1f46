"""What a step's traced ops say about how it may be compiled, and whether it may be run for a trial."""

import functools
import re

import tensorflow as tf

from trainer.compilation import draws, preconditions
from trainer.compilation.blockers import layer_of
from trainer.compilation.legality import Hazards
from trainer.compilation.operations import CALLERS, Found, walk
from trainer.internals import tf_private

UPDATE_SCOPE = "update"
# TensorFlow calls these stateful, but they touch nothing except variables, which can be put back.
CONTAINED = re.compile(
    r".*Variable.*|VarIsInitializedOp|VarHandleOp|Resource.*|RngReadAndSkip|Assert|CheckNumerics.*|DisableCopyOnRead"
    r"|LookupTable(Find|Size|Export).*|CudnnRNN.*|Collective.*|Nccl.*|Xla.*|TensorArray.*|Stack.*"
)
UNSEEDED_DRAW = re.compile(r"Random.*|.*TruncatedNormal|Multinomial|.*CandidateSampler|SampleDistorted.*")
SEEDED_DRAW = re.compile(r"Stateless(?!If|While|Case).*")


def in_graph(graph: tf.Graph, layer_names: set[str]) -> Hazards:
    effects, seeds, lost, writes_summaries = [], [], [], False
    for found in walk(graph):
        kind, in_update = found.op.type, found.name.startswith(f"{UPDATE_SCOPE}/")
        if _has_side_effect(kind):
            is_draw = bool(UNSEEDED_DRAW.fullmatch(kind))
            effects.append(_place(found, layer_names))
            lost.append((in_update, f"{'the seed' if is_draw else 'the effect'} of {effects[-1]}"))
            seeds += [lost[-1][1]] * is_draw
            writes_summaries |= "Summary" in kind
        elif _draws_otherwise(found.op) or (SEEDED_DRAW.fullmatch(kind) and _is_in_a_function(found)):
            lost.append((in_update, f"the random numbers of {_place(found, layer_names)}"))
        elif _check_is_lost(found, in_update):
            lost.append((in_update, f"the check of {_place(found, layer_names)}"))
    in_model, in_update_only = ([what for where, what in lost if where is part] for part in (False, True))
    return Hazards(
        next(iter(effects), None),
        tuple(dict.fromkeys(in_model)),
        tuple(dict.fromkeys(in_update_only)),
        tuple(seeds),
        writes_summaries,
    )


@functools.cache
def _has_side_effect(kind: str) -> bool:
    definition = tf.Graph().op_def_for_type(kind) if hasattr(tf.raw_ops, kind) else None
    return bool(definition and definition.is_stateful) and kind not in CALLERS and not CONTAINED.fullmatch(kind)


def _draws_otherwise(op: tf.Operation) -> bool:
    if not SEEDED_DRAW.fullmatch(op.type):
        return False
    dtypes = draws.SAME_UNDER_XLA.get(op.type, ())
    return dtypes is not None and op.outputs[0].dtype not in dtypes


def _is_in_a_function(found: Found) -> bool:
    """A `tf.function` of the user's keeps its first trace, whatever the plan."""
    return any("PartitionedCall" in caller.type for caller in found.callers)


def _check_is_lost(found: Found, in_update: bool) -> bool:
    """The step carries a check as a flag, which cannot leave a loop or a branch."""
    if is_gradient(found.name) or (found.callers and preconditions.is_guarded_assert(found.callers[-1])):
        return False
    needed = preconditions.of(found.op)
    if needed is None or (needed.holds and not found.callers and not in_update):
        return False
    checked = found.op.inputs[1:2] if needed.fault == preconditions.BAD_INDEX else found.op.inputs
    if found.op.type == "ScatterNd" or any(map(preconditions.depends_on_data, checked)):
        return True
    if needed.holds is None:  # XLA checks a constant slice while it compiles
        return False
    # A check of constants loses nothing unless it fails.
    with found.op.graph.as_default():
        return tf_private.folded(needed.holds()) is False


def is_gradient(op_name: str) -> bool:
    """The backward pass uses the indices that the forward pass has checked."""
    return op_name.startswith(("gradient_tape/", "gradients/")) or "/gradient_tape/" in op_name


def _place(found: Found, layer_names: set[str]) -> str:
    layer = layer_of(found.name, layer_names)
    return f"the op {found.op.type}" + (f" in layer {layer}" if layer else "")
