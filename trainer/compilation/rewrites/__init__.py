"""Faster, mathematically equal forms of Keras's layers. docs/compiling.md lists them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import keras

from trainer.compilation.rewrites import attention, batch_norm, dense, dropout, layer_norm, pooling, recurrent
from trainer.compilation.rewrites.base import Rewrite, Target, is_plain
from trainer.internals import keras_private
from trainer.internals.patching import patched

ALL = tuple(module.REWRITE for module in (batch_norm, layer_norm, dense, attention, recurrent, pooling, dropout))
Replaced = defaultdict[str, set[str]]  # for each rewrite, the layers in which it really took the original's place


@dataclass(frozen=True)
class Match:
    """A layer of the kind that a rewrite is about."""

    rewrite: Rewrite
    layer: keras.Layer
    declined: str | None  # the reason


def survey(model: keras.Model, target: Target) -> list[Match]:
    """Each layer that a rewrite is about, whether or not it fits."""
    return [
        Match(rewrite, layer, _reason(rewrite, layer, target))
        for rewrite in ALL
        for layer in keras_private.layers_of(model)
        if isinstance(layer, rewrite.kinds)
    ]


def _reason(rewrite: Rewrite, layer: keras.Layer, target: Target) -> str | None:
    if type(layer) not in rewrite.kinds or rewrite.method in vars(layer):
        return "it is a subclass"
    if not layer.built:
        return "it is never called"
    if not all(map(is_plain, keras_private.layers_of(layer))):
        return "it is quantised, has LoRA, or its weights are not float32"
    return rewrite.declines(layer, target)


def fitting(model: keras.Model, target: Target) -> tuple[str, ...]:
    """The rewrites that would change something."""
    return tuple(dict.fromkeys(match.rewrite.name for match in survey(model, target) if not match.declined))


@contextmanager
def applied(
    model: keras.Model, names: tuple[str, ...], target: Target, exact: Iterable[keras.Layer], replaced: Replaced
) -> Iterator[None]:
    """The `exact` layers keep float32 products."""
    kept = set(map(id, exact))
    with ExitStack() as stack:
        for match in survey(model, target) if names else ():
            rewrite, layer = match.rewrite, match.layer
            if rewrite.name in names and not match.declined:
                layers_target = replace(target, bfloat16_products=False) if id(layer) in kept else target
                stack.enter_context(
                    patched(layer, **{rewrite.method: _method(rewrite, layer, layers_target, replaced)})
                )
        yield


def _method(rewrite: Rewrite, layer: keras.Layer, target: Target, replaced: Replaced) -> Callable:
    original = getattr(layer, rewrite.method)

    def method(*arguments: object, **named: object) -> object:
        result = rewrite.replacement(layer, target, original, *arguments, **named)
        if result is NotImplemented:
            return original(*arguments, **named)
        replaced[rewrite.name].add(layer.name)
        return result

    return method
