"""Finding the variables that a model holds beyond its weights, and putting variables back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import keras
import numpy as np

from trainer.internals import keras_private

Item = TypeVar("Item")


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """A model with its own train step may hold several, and an optimizer may wrap others."""
    held = list(vars(model).values())
    held += [one for group in held if isinstance(group, list | tuple) for one in group]
    held += [one for group in held if isinstance(group, dict) for one in group.values()]
    found = [one for one in held if isinstance(one, keras.Optimizer)]
    for optimizer in found:
        found += getattr(optimizer, "optimizers", [])
        found += [optimizer.inner_optimizer] if hasattr(optimizer, "inner_optimizer") else []
    return distinct(found)


def distinct(items: Sequence[Item]) -> list[Item]:
    return list({id(item): item for item in items}.values())


def recurrent_states(model: keras.Model) -> list[keras.Variable]:
    """Keras does not count these among a layer's variables."""
    stateful = [layer for layer in keras_private.layers_of(model) if getattr(layer, "stateful", False)]
    states = keras.tree.flatten([getattr(layer, "states", None) for layer in stateful])
    return [state for state in states if isinstance(state, keras.Variable)]


def _compact(value: np.ndarray) -> np.ndarray:
    """A fresh optimizer's state is twice the model's size, and all zeros."""
    value = np.asarray(value)
    return value if value.dtype == object or value.any() else np.broadcast_to(np.zeros([], value.dtype), value.shape)


@contextmanager
def preserved(variables: Sequence[keras.Variable]) -> Iterator[None]:
    values = [_compact(variable.numpy()) for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
