"""From the `data` config to examples, and from those to batches."""

import inspect
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.aliases import UserData
from trainer.config import presets, targets
from trainer.config.schema import Config
from trainer.data import arrays, sharded
from trainer.data.batches import Arrays, Batches
from trainer.data.examples import Description, Examples, is_one_hot, task_of
from trainer.data.keras_inputs import adapted
from trainer.devices import HOST, Devices, on_host
from trainer.errors import BadInput

VALIDATION_FRACTION = 0.2  # of a user's function that returns one pair of arrays
LABELLED_BATCHES = 1000  # read from a stream to find its classes, when the config leaves that to us


def load(config: Config, trained_on: Description | None = None, devices: Devices = HOST) -> Examples:
    offered: dict[str, Any] = {"seed": config.seed, "batch_size": config.train.batch_size, "trained_on": trained_on}
    if config.data["_target_"].startswith("trainer."):
        offered["devices"] = devices
    # `workers` alone could mean anything, such as a PyDataset's threads.
    if shards := targets.takes(config.data, "worker"):
        offered |= {"worker": devices.worker, "workers": devices.workers}
    source = {"_target_": _preset_source(config, trained_on)} if presets.uses_preset(config) else {}
    with on_host():
        found = targets.build(config.data | source, **offered)
        if isinstance(found, Examples):
            return found
        examples = _from_users_function(found, config, trained_on)
        if not shards or devices.workers == 1:
            return examples
        return sharded.described_alike(examples, lambda agreed: _from_users_function(found, config, agreed), devices)


def _preset_source(config: Config, trained_on: Description | None) -> str:
    source = presets.SOURCES[config.data["_target_"]]
    if trained_on and not source.startswith(f"trainer.data.{trained_on.source}."):
        raise BadInput("The preset was trained on another kind of data. Leave data= out, and set data.path alone.")
    return source


def for_model(examples: Examples, model: keras.Model) -> Examples:
    """Through a preset's own preprocessing, which also completes their description."""
    with on_host():
        return examples.preprocess(model) if examples.preprocess else examples


def _is_stream(part: UserData) -> bool:
    return isinstance(part, tf.data.Dataset | keras.utils.PyDataset) or inspect.isgenerator(part)


def _from_users_function(found: UserData, config: Config, trained_on: Description | None) -> Examples:
    if isinstance(found, dict) and "train" in found:
        train, validation = found["train"], found.get("validation", found.get("test"))
    elif isinstance(found, tuple) and len(found) == 2 and (_is_stream(found[0]) or _are_splits(found)):
        train, validation = found
    elif _is_stream(found) or (isinstance(found, tuple) and len(found) in (2, 3)):
        train, validation = found, None
    else:
        raise BadInput(
            f"{config.data['_target_']} returned a {type(found).__name__}. Return (x, y), a batched tf.data.Dataset, "
            "or two of either, to train and to validate on."
        )
    if _is_stream(train):
        return Examples(train, validation, _describe_stream(train, config))
    if any(isinstance(part, dict | tuple) for part in train[:2]):
        return Examples(train, validation, None)
    return arrays.from_arrays(train, validation, VALIDATION_FRACTION, config.seed, trained_on=trained_on)


def _are_splits(found: tuple) -> bool:
    return isinstance(found[0], tuple) and (found[1] is None or isinstance(found[1], tuple) or _is_stream(found[1]))


def _describe_stream(stream: UserData, config: Config) -> Description | None:
    spec = getattr(stream, "element_spec", None)
    if not (isinstance(spec, tuple) and len(spec) > 1 and all(isinstance(one, tf.TensorSpec) for one in spec)):
        return None
    if not spec[1].shape.rank:
        raise BadInput(f"{config.data['_target_']} returned single examples. Add .batch(batch_size) to the dataset.")
    batches = list(
        stream.take(LABELLED_BATCHES).map(lambda x, y, *_: (tf.reduce_max(x) if x.dtype.is_integer else 0, y))
    )
    if not batches:
        return None
    labels = np.concatenate([y.numpy().ravel() for _, y in batches])
    shape, label_shape = spec[0].shape[1:].as_list(), spec[1].shape[1:]
    if labels.dtype.kind == "f" and (label_shape.num_elements() != 1 or task_of(labels, None) == "regression"):
        one_hot = all(is_one_hot(y.numpy()) for _, y in batches)
        return Description(
            shape, label_shape.num_elements() or 1, "classification" if one_hot else "regression", one_hot
        )
    task = "classification" if label_shape.num_elements() == 1 else "next_token"
    description = Description(shape, max(int(labels.max()) + 1, 2), task)
    if len(shape) == 1 and spec[0].dtype in (tf.int32, tf.int64):
        description.vocabulary = max(int(largest) for largest, _ in batches) + 1
    return description


def batched(examples: Examples, part: UserData, batch_size: int | None, shuffle: bool, devices: Devices) -> Batches:
    """`part` is `examples.train` or `examples.validation`, and `batch_size` is over all workers."""
    if examples.user_sharded and batch_size:
        start, end = devices.worker_bounds(batch_size)
        batch_size = max(end - start, 1)
    batches: Batches
    if hasattr(part, "batched"):
        batches = part.batched(batch_size, shuffle)
    elif _is_stream(part):
        batches = adapted(part, shuffle)
    elif examples.description and batch_size:
        batches = Arrays.of(part, batch_size, shuffle)
    else:
        named = dict(zip(("x", "y", "sample_weight"), part, strict=False))
        batches = adapted(**named, shuffle=shuffle, batch_size=batch_size)
    return replace(batches, user_sharded=examples.user_sharded)
