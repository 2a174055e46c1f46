"""Faster, mathematically equal forms of Keras's layers. docs/compiling.md lists them."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import keras

from trainer import private
from trainer.compilation.rewrites import attention, batch_norm, dense, dropout, layer_norm, pooling, recurrent
from trainer.compilation.rewrites.base import Rewrite, Setting, is_plain
from trainer.patching import patched

ALL = tuple(module.REWRITE for module in (batch_norm, layer_norm, dense, attention, recurrent, pooling, dropout))


@dataclass(frozen=True)
class Match:
    rewrite: Rewrite
    layer: keras.Layer
    declined: str | None  # the reason


def survey(model: keras.Model, setting: Setting) -> list[Match]:
    """Each layer that a rewrite is about, whether or not it fits."""
    return [
        Match(rewrite, layer, _reason(rewrite, layer, setting))
        for rewrite in ALL
        for layer in private.layers_of(model)
        if isinstance(layer, rewrite.kinds)
    ]


def _reason(rewrite: Rewrite, layer: keras.Layer, setting: Setting) -> str | None:
    if type(layer) not in rewrite.kinds or rewrite.method in vars(layer):
        return "it is a subclass"
    if not layer.built:
        return "it is never called"
    if not all(map(is_plain, private.layers_of(layer))):
        return "it is quantised, has LoRA, or its weights are not float32"
    return rewrite.declines(layer, setting)


def fitting(model: keras.Model, setting: Setting) -> tuple[str, ...]:
    """The rewrites that would change something."""
    return tuple(dict.fromkeys(match.rewrite.name for match in survey(model, setting) if not match.declined))


@contextmanager
def applied(
    model: keras.Model, names: tuple[str, ...], setting: Setting, exact: Iterable[keras.Layer]
) -> Iterator[None]:
    """The `exact` layers keep float32 products."""
    kept = set(map(id, exact))
    with ExitStack() as stack:
        for match in survey(model, setting) if names else ():
            rewrite, layer = match.rewrite, match.layer
            if rewrite.name in names and not match.declined:
                own = replace(setting, bfloat16_products=False) if id(layer) in kept else setting
                replacement = functools.partial(rewrite.replacement, layer, own, getattr(layer, rewrite.method))
                stack.enter_context(patched(layer, **{rewrite.method: replacement}))
        yield
