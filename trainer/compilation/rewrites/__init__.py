"""Faster, mathematically equal forms of Keras's layers. docs/compiling.md lists them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import keras

from trainer.compilation.plan import Plan
from trainer.compilation.rewrites import (
    activation,
    attention,
    batch_norm,
    convolution,
    dense,
    dropout,
    group_norm,
    keras_ops,
    layer_norm,
    pooling,
    recurrent,
    resampling,
    rotary,
)
from trainer.compilation.rewrites.base import Rewrite, Target, changed_by_subclass, is_plain, targets_of
from trainer.internals import keras_private
from trainer.internals.patching import patched

_MODULES = (
    batch_norm,
    layer_norm,
    dense,
    attention,
    recurrent,
    pooling,
    dropout,
    convolution,
    activation,
    group_norm,
    resampling,
    rotary,
    keras_ops,
)
ALL = tuple(module.REWRITE for module in _MODULES)
Key = tuple[str, int, Target]  # of a rewrite in one layer, in one form


@dataclass(frozen=True)
class Match:
    """A layer of the kind that a rewrite is about."""

    rewrite: Rewrite
    layer: keras.Layer
    declined: str | None  # the reason


def survey(model: keras.Model, target: Target) -> list[Match]:
    """Each layer that a rewrite is about, whether or not it fits."""
    matches = [
        Match(rewrite, layer, _reason(rewrite, layer, kind, target))
        for rewrite in ALL
        for layer in keras_private.layers_of(model)
        if (kind := rewrite.kind_of(layer))
    ]
    taken = {id(one.layer) for one in matches if one.rewrite is not keras_ops.REWRITE and not one.declined}
    return [one for one in matches if one.rewrite is not keras_ops.REWRITE or id(one.layer) not in taken]


def _reason(rewrite: Rewrite, layer: keras.Layer, kind: type, target: Target) -> str | None:
    if changed := changed_by_subclass(layer, kind, rewrite.method):
        return f"it is a subclass with its own {changed}"
    if not layer.built:
        return "it is never called"
    if not all(map(is_plain, keras_private.layers_of(layer))):
        return "it is quantised, or its weights are not float32"
    if getattr(layer, "lora_enabled", False) and rewrite is not dense.REWRITE:
        return "it has LoRA"
    return rewrite.declines(layer, target)


def fitting(model: keras.Model, target: Target) -> tuple[str, ...]:
    """The rewrites that would change something."""
    return tuple(dict.fromkeys(match.rewrite.name for match in survey(model, target) if not match.declined))


def attends(layer: keras.Layer) -> bool:
    """In a way that can go block by block."""
    return bool(attention.REWRITE.kind_of(layer)) or keras_ops.ATTENTION in keras_ops.ops_of(layer)


def kernels_of(plan: Plan) -> list[str]:
    """The families that must be compiled before it can start."""
    return [*kernel_families(plan.rewrites), *["head"] * plan.savings.chunked_loss]


def kernel_families(names: tuple[str, ...]) -> list[str]:
    """That a plan with these rewrites may use."""
    families = [family for one in ALL if one.name in names for family in one.kernels]
    return list(dict.fromkeys([*families, "loss", "update"])) if families else []


@dataclass(frozen=True)
class Substitute:
    """A rewrite as it stands in for one layer's method."""

    rewrite: Rewrite
    layer: keras.Layer
    target: Target
    original: Callable

    @property
    def key(self) -> Key:
        return (self.rewrite.name, id(self.layer), self.target)

    def __call__(self, *arguments: object, **named: object) -> object:
        return self.rewrite.replacement(self.layer, self.target, self.original, *arguments, **named)


def substitutes(
    model: keras.Model, names: tuple[str, ...], target: Target, exact: Iterable[keras.Layer]
) -> list[Substitute]:
    """The `exact` layers keep float32 products."""
    # Blockwise attention is a form of these two, which a plan has whether or not it names them.
    names += (attention.REWRITE.name, keras_ops.REWRITE.name) * target.blockwise_attention
    matches = [one for one in survey(model, target) if one.rewrite.name in names and not one.declined] if names else []
    targets = targets_of((one.layer for one in matches), target, exact)
    return [
        Substitute(one.rewrite, one.layer, own, getattr(one.layer, one.rewrite.method))
        for one, own in zip(matches, targets, strict=True)
    ]


@contextmanager
def applied(chosen: list[Substitute], run: Callable[..., object]) -> Iterator[None]:
    """Each layer's method becomes `run(its substitute, ...)`."""
    with ExitStack() as stack:
        if any(one.rewrite is keras_ops.REWRITE for one in chosen):
            stack.enter_context(keras_ops.hooked())
        for one in chosen:
            stack.enter_context(patched(one.layer, **{one.rewrite.method: functools.partial(run, one)}))
        yield
