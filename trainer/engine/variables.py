"""Finding the variables that a model holds beyond its weights, and putting variables back."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import keras
import tensorflow as tf

from trainer.internals import keras_private, tf_private


def optimizers_of(model: keras.Layer) -> list[keras.Optimizer]:
    """A model with its own train step may hold several, and an optimizer may wrap others."""
    held = list(vars(model).values())
    held += [one for group in held if isinstance(group, list | tuple) for one in group]
    held += [one for group in held if isinstance(group, dict) for one in group.values()]
    found = [one for one in held if isinstance(one, keras.Optimizer)]
    for optimizer in found:
        found += getattr(optimizer, "optimizers", [])
        found += [optimizer.inner_optimizer] if hasattr(optimizer, "inner_optimizer") else []
    return distinct(found)


def inner_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Those of the models and layers inside it, which its own train step may use."""
    own = set(map(id, optimizers_of(model)))
    found = [one for layer in keras_private.layers_of(model)[1:] for one in optimizers_of(layer)]
    return distinct([one for one in found if id(one) not in own])


def all_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    return optimizers_of(model) + inner_optimizers(model)


def wraps_others(optimizer: keras.Optimizer) -> bool:
    return hasattr(optimizer, "inner_optimizer") or hasattr(optimizer, "optimizers")


def held_variables(owners: Sequence[object]) -> list[tf.Variable]:
    """Plain TensorFlow variables and generators' states among their attributes."""
    held = [value for owner in owners for value in vars(owner).values()]
    held = [value.state if isinstance(value, tf.random.Generator) else value for value in held]
    return [value for value in held if isinstance(value, tf.Variable)]


def distinct[Item](items: Sequence[Item]) -> list[Item]:
    return list({id(item): item for item in items}.values())


def recurrent_states(model: keras.Model) -> list[keras.Variable]:
    """Keras does not count these among a layer's variables."""
    stateful = [layer for layer in keras_private.layers_of(model) if getattr(layer, "stateful", False)]
    states = keras.tree.flatten([getattr(layer, "states", None) for layer in stateful])
    return [state for state in states if isinstance(state, keras.Variable)]


@contextmanager
def preserved(variables: Sequence[keras.Variable | tf.Variable]) -> Iterator[None]:
    """TensorFlow copies what was read only if the variable is then written."""
    held = [one.value if isinstance(one, keras.Variable) else one for one in variables]
    values = [one.read_value() for one in held]
    try:
        yield
    finally:
        for variable, value in zip(held, values, strict=True):
            variable.assign(value)


@contextmanager
def silenced() -> Iterator[None]:
    """An eager pass that is no part of training prints nothing, and writes no summary."""

    def is_about_training(record: logging.LogRecord) -> bool:
        # Keras traces a function for each eager call of some layers, such as a grouped convolution.
        return "triggered tf.function retracing" not in record.getMessage()

    tf.get_logger().addFilter(is_about_training)
    try:
        with tf.summary.record_if(lambda: not tf.executing_eagerly()), tf_private.without_eager_prints():
            yield
    finally:
        tf.get_logger().removeFilter(is_about_training)
