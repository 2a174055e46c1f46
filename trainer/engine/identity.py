"""Descriptions of a model, an optimizer and data that are the same in every process that builds them alike."""

import hashlib
import inspect
import json
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.data.batches import leaves_of
from trainer.devices import on_host
from trainer.feeds import ArrayFeed, Feed
from trainer.internals import keras_private

PLAIN = (bool, int, float, str, type(None))
# Keras numbers the names that it makes up, draws seeds, and sets these while it runs.
INCIDENTAL = (
    "name",
    "seed",
    "built",
    "compiled",
    "stop_training",
    "stop_evaluating",
    "stop_predicting",
    "supports_jit",
)
SAMPLED_ROWS = 256


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def _settings(owner: object) -> dict[str, Any]:
    """Not `get_config`, which a user's class need not have."""
    found = {}
    for name, value in vars(owner).items():
        if (
            name.startswith("_")
            or name in INCIDENTAL
            or name in ("train_function", "test_function", "predict_function")
        ):
            continue
        if isinstance(value, PLAIN) or (type(value) is tuple and all(isinstance(item, PLAIN) for item in value)):
            found[name] = value
        elif inspect.isfunction(value):
            found[name] = value.__name__
    return found


def of_model(model: keras.Model) -> str:
    layers = [
        (
            type(layer).__qualname__,
            layer.dtype_policy.name,
            layer.trainable,
            {} if isinstance(layer, keras.Model) else _settings(layer),
        )
        for layer in keras_private.layers_of(model)
    ]
    losses = [(type(loss).__name__, _settings(loss)) for loss in keras_private.losses_of(model)]
    return digest([layers, losses, [(tuple(weight.shape), weight.dtype) for weight in model.weights]])


def of_optimizers(optimizers: list[keras.Optimizer]) -> str:
    """Without the learning rate, which callbacks change as a run goes on."""
    return digest([(type(optimizer).__qualname__, _settings(optimizer)) for optimizer in optimizers])


def of_shapes(feed: Feed) -> str:
    return digest([isinstance(feed, ArrayFeed), repr(feed.spec), feed.batch_rows])


def of_data(feed: Feed) -> str:
    """Shapes, length and, for arrays, a sample of the rows. It does not depend on which feed suits the devices."""
    described: list[Any] = [[(leaf.dtype.name, leaf.shape.rank) for leaf in leaves_of(feed.sample)], feed.steps]
    if feed.arrays is not None:
        arrays = leaves_of(feed.arrays)
        rows = arrays[0].shape[0]
        with on_host():
            described += [rows, of_tensors([array[:: rows // SAMPLED_ROWS + 1] for array in arrays])]
    # The shares that a user's function makes depend on how many workers there are.
    return digest(feed.devices.all_gather(described) if feed.user_sharded else described)


def of_weights(model: keras.Model) -> str:
    return of_variables(model.weights)


def of_variables(variables: Iterable[keras.Variable]) -> str:
    return of_tensors([one.value.read_value() for one in variables])


def of_tensors(nest: Nest) -> str:
    leaves = [leaf for leaf in tf.nest.flatten(nest, expand_composites=True) if leaf is not None]
    with on_host():
        return digest([tf.fingerprint(tf.reshape(leaf, [1, -1])).numpy().tolist() for leaf in leaves])
