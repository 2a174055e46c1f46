"""What keeps XLA from compiling a model, in the user's terms."""

import re
from dataclasses import dataclass

import keras

from trainer import private
from trainer.errors import BadInput

WAY_ROUND = "Use compile=graph, or compile=xla compile.xla_reach=update to keep the model outside XLA"
_UNSUPPORTED = re.compile(
    r"No registered '(\w+)' OpKernel for '?XLA_\w+'? devices compatible with node \{\{node (\S+?)\}"
)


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
    return {layer.name for layer in private.layers_of(model)}


def parse(message: str, model: keras.Model) -> list[Blocker]:
    found = [Blocker(op, layer_of(node, layer_names(model))) for op, node in _UNSUPPORTED.findall(message)]
    return list(dict.fromkeys(found))


def from_error(error: Exception, model: keras.Model) -> BadInput | None:
    if found := parse(str(error), model):
        return BadInput(f"{'. '.join(map(str, found[:3]))}. {WAY_ROUND}.")
    return None
