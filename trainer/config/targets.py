"""Calling what a `_target_` names."""

import functools
import importlib.util
import inspect
import os
import pkgutil
import re
import sys
from annotationlib import Format
from collections.abc import Callable
from typing import Any

from trainer.aliases import Json, Record
from trainer.errors import BadInput, suggest


def resolve(path: str) -> Any:
    """Not Hydra's `instantiate`, which wraps errors in the user's code and so hides their type and traceback."""
    # `python -m trainer` has the working folder on the path, and the `trainer` script must behave alike.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
        importlib.invalidate_caches()
    if not (isinstance(path, str) and re.fullmatch(r"(?!\d)\w+([.:](?!\d)\w+)*", path)):
        raise BadInput(f"{path} is not a Python name. Write module or module.name, without a folder or .py.")
    try:
        return pkgutil.resolve_name(path)
    except ModuleNotFoundError as error:
        if error.name != path.split(".")[0]:
            raise
        raise BadInput(f"There is no module {error.name} for {path}. Run from its folder, or install it.") from None
    except AttributeError as error:
        if error.name not in path.split("."):
            raise
        submodule = f"{getattr(error.obj, '__name__', '')}.{error.name}"
        if hasattr(error.obj, "__path__") and importlib.util.find_spec(submodule):
            # The submodule exists, so importing it failed; that error is the one to see.
            importlib.import_module(submodule)
        public = [name for name in dir(error.obj) if not name.startswith("_")]
        raise BadInput(f"{path} does not exist. {suggest(error.name or path, public)}") from None


def short_name(path: object) -> str:
    """`convnet`, of `trainer.models.builtin.convnet`."""
    return str(path).rpartition(".")[2]


def signature_of(target: Callable) -> inspect.Signature:
    """Of a user's function or class, whose annotations may name what only a type checker imports."""
    function = target.__init__ if inspect.isclass(target) else target
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def _target_of(node: Record) -> Callable:
    if not callable(target := resolve(node["_target_"])):
        raise BadInput(f"{node['_target_']} cannot be called. Name a function or class, as module.name.")
    return target


def takes(node: Record, name: str) -> bool:
    """Whether the node's `_target_` names this parameter, and the node leaves it open."""
    return name not in node and name in signature_of(_target_of(node)).parameters


def build(node: Json, **offered: object) -> Any:
    """Call each `_target_` in `node` with the keys beside it. The outermost also gets what it names of `offered`."""
    if isinstance(node, list):
        return [build(item) for item in node]
    if not isinstance(node, dict):
        return node
    arguments = {key: build(value) for key, value in node.items() if key not in ("_target_", "_partial_")}
    if "_target_" not in node:
        return arguments
    target = _target_of(node)
    if node.get("_partial_"):
        return functools.partial(target, **arguments)
    signature = signature_of(target)
    arguments = {key: value for key, value in offered.items() if key in signature.parameters} | arguments
    try:
        signature.bind(*[None] * inspect.isclass(target), **arguments)
    except TypeError as error:
        raise BadInput(f"{node['_target_']} cannot be called as configured: {error}.") from None
    return target(**arguments)
