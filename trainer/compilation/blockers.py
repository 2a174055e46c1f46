"""What keeps XLA from compiling a model, in the user's terms."""

import re
from dataclasses import dataclass

import keras

from trainer.compilation.plan import Plan
from trainer.devices import cudnn
from trainer.errors import BadInput
from trainer.internals import keras_private, tf_private

WAY_ROUND = "Use compile=graph, or compile=xla compile.xla_reach=update to keep the model outside XLA"
_UNSUPPORTED = re.compile(
    r"No registered '(\w+)' OpKernel for '?XLA_\w+'? devices compatible with node \{\{node (\S+?)\}"
)
_FAILED_NODE = (r"Detected at node '?([\w./-]+)", r"\{\{node ([\w./-]+)\}\}", r"\[Op:(\w+)\]")


@dataclass(frozen=True)
class Blocker:
    op: str
    layer: str | None

    def __str__(self) -> str:
        return f"XLA cannot compile the op {self.op}" + (f" in layer {self.layer}" if self.layer else "")


def layer_of(node_name: str, layer_names: set[str]) -> str | None:
    """The innermost layer in an op's name scope. TensorFlow appends `_1` to a scope that it has seen before."""
    for scope in reversed(node_name.split("/")[:-1]):
        for name in (scope, re.sub(r"_\d+$", "", scope)):
            if name in layer_names:
                return name
    return None


def layer_names(model: keras.Model) -> set[str]:
    return {layer.name for layer in keras_private.layers_of(model)}


def parse(message: str, model: keras.Model) -> list[Blocker]:
    found = [Blocker(op, layer_of(node, layer_names(model))) for op, node in _UNSUPPORTED.findall(message)]
    return list(dict.fromkeys(found))


def from_error(error: Exception, model: keras.Model, plan: Plan) -> BadInput | None:
    """For an op that cannot run under this plan."""
    text = str(error)
    if plan.jit_compile and (found := parse(text, model)):
        return BadInput(f"{'. '.join(map(str, found[:3]))}. {WAY_ROUND}.")
    if "RNN mask" in text and "cuDNN" in text:
        return BadInput(
            f"A batch has a sequence that cuDNN cannot take: empty, or padded before its end. {cudnn.WAY_ROUND}"
        )
    if tf_private.determinism_enabled() and re.search("determinis", text, re.IGNORECASE):
        nodes = [found for pattern in _FAILED_NODE for found in re.findall(pattern, text)]
        layer = next(filter(None, (layer_of(node, layer_names(model)) for node in nodes)), None)
        op = f"The op {re.sub(r'_[0-9]+$', '', nodes[0].rpartition('/')[2])}" if nodes else "An op"
        place = f"{op} in layer {layer}" if layer else op
        remedy = f"{WAY_ROUND}, or drop" if plan.jit_compile else "Use distribute.device=cpu, or drop"
        return BadInput(
            f"{place} has no deterministic form under this plan ({plan.mode}). {remedy} deterministic=true."
        )
    return None
