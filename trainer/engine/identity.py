"""Descriptions of a model, an optimizer and data that are the same in every process that builds them alike."""

import hashlib
import inspect
import json
from typing import Any

import keras
import tensorflow as tf

from trainer import private
from trainer.engine.feed import ArrayFeed, Feed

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


def digest(value: Any) -> str:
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
        for layer in private.layers_of(model)
    ]
    losses = [(type(loss).__name__, _settings(loss)) for loss in private.losses_of(model)]
    return digest([layers, losses, [(tuple(weight.shape), weight.dtype) for weight in model.weights]])


def of_optimizers(optimizers: list[keras.Optimizer]) -> str:
    """Without the learning rate, which callbacks change as a run goes on."""
    return digest([(type(optimizer).__qualname__, _settings(optimizer)) for optimizer in optimizers])


def of_shapes(feed: Feed) -> str:
    return digest([isinstance(feed, ArrayFeed), repr(feed.spec), feed.batch_rows])


def of_data(feed: Feed) -> str:
    """Shapes, length and, for arrays, a sample of the rows. It does not depend on which feed suits the devices."""
    leaves = [leaf for leaf in tf.nest.flatten(feed.sample) if leaf is not None]
    shapes = [(leaf.dtype.name, leaf.shape.rank) for leaf in leaves]
    if feed.arrays is None:
        return digest([shapes, feed.steps])
    arrays = [array for array in tf.nest.flatten(feed.arrays) if array is not None]
    rows = arrays[0].shape[0]
    return digest([shapes, feed.steps, rows, of_tensors([array[:: rows // SAMPLED_ROWS + 1] for array in arrays])])


def of_tensors(nest: Any) -> str:
    leaves = [leaf for leaf in tf.nest.flatten(nest, expand_composites=True) if leaf is not None]
    with tf.device("CPU:0"):
        return digest([tf.fingerprint(tf.reshape(leaf, [1, -1])).numpy().tolist() for leaf in leaves])
