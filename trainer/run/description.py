"""What tells one run from another, by parts that a refusal can name."""

import sys
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from trainer.aliases import Json, Record
from trainer.config.schema import Config
from trainer.config.targets import signature_of
from trainer.data.batches import Arrays, Batches, leaves_of
from trainer.engine import fingerprint, identity, probe
from trainer.engine.prepared import Prepared
from trainer.engine.variables import all_optimizers, optimizers_of, wraps_others
from trainer.internals import keras_private, tf_private
from trainer.run import attributes
from trainer.run.job import Job

TRACED, PYTHON = "traced model or loss", "python"
# A pipeline's seeds depend on what else the process has drawn, and these others change no batch.
INCIDENTAL = ("seed", "name", "variant_tensor", "num_parallel", "buffer_size", "metadata", "options", "graph_attr")


def learning_rates(model: keras.Model) -> list[Json]:
    """In the words of each optimizer's config, as the first release stored them."""

    def of(optimizer: keras.Optimizer) -> Json:
        source = keras_private.learning_rate_source(optimizer)
        if source is None or wraps_others(optimizer):
            return None
        if isinstance(source, keras.Variable):
            return float(source.numpy())
        return "__lambda__" if getattr(source, "__name__", "") == "<lambda>" else type(source).__name__

    return [of(optimizer) for optimizer in optimizers_of(model)]


def of_call(config: Config, job: Job) -> Record:
    """Before any hook has run. On the command line, the config says all but what the files hold."""
    model = job.model
    described = {
        PYTHON: sys.implementation.cache_tag,
        "optimizer": identity.of_optimizers(optimizers_of(model)),
        "learning rate": learning_rates(model),
        "data set": _of_batches(job.train),
        "validation set": job.validation and _of_batches(job.validation),
    }
    if config.model:
        return described
    every, length = all_optimizers(model), job.length
    sources = [keras_private.learning_rate_source(one) for one in every]
    steering = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
    schedules = [_arguments(one) for one in job.callbacks if isinstance(one, steering)]
    return described | {
        "optimizer setting": identity.digest(
            [identity.of_optimizers(every), [keras_private.decay_exclusions(one, model.weights) for one in every]]
        ),
        "schedule": attributes.digest([sources, sorted(map(attributes.digest, schedules))]),
        "set of frozen layers": [n for n, layer in enumerate(keras_private.layers_of(model)) if not layer.trainable],
        "seed": keras_private.global_seed(),
        "shuffle or batch_size": [job.train.shuffle, job.train.batch_size] if isinstance(job.train, Arrays) else None,
        "initial_epoch or steps_per_epoch": [job.initial_epoch, length.steps_per_epoch],
        "validation_steps or validation_freq": [length.validation_steps, length.validation_freq],
    }


def _arguments(callback: keras.callbacks.Callback) -> dict[str, Any]:
    names = {name for kind in type(callback).__mro__[:-1] for name in signature_of(kind).parameters}
    return {name: value for name, value in vars(callback).items() if name in names - {"verbose"}}


def of_session(config: Config, ready: Prepared) -> Record:
    """Of the model as it was built and traced."""
    model = ready.model
    described = {"model": identity.of_model(model), "data or batch size": identity.of_data(ready.feed)}
    described["optimizer after its callbacks"] = identity.of_optimizers(optimizers_of(model))
    if config.model.get("_target_", "").startswith("trainer.models.builtin."):
        return described
    traced = ready.session.probe
    if traced.graph and ready.feed.arrays is None:
        traced = probe.trace(model, ready.feed.spec)  # a stream's first batch may have any shape
    vocabularies = [one.get_vocabulary() for one in keras_private.layers_of(model) if hasattr(one, "get_vocabulary")]
    # Another release traces other ops for the same model, so digests are compared within one only.
    tracer = [fingerprint.REVISION, tf.__version__, keras.__version__, model.distribute_strategy.num_replicas_in_sync]
    name = f"{TRACED}, {identity.digest([*tracer, ready.feed.sharded])}"
    return described | ({name: identity.digest([traced.fingerprint, vocabularies])} if traced.graph else {})


def difference(stored: Record, described: Record) -> str | None:
    """The first part that differs. One that an earlier release did not store cannot, nor another Python's bytecode."""
    if stored.get(PYTHON) != described.get(PYTHON):
        described = {part: one for part, one in described.items() if part != PYTHON and not attributes.has_code(one)}
    parts = [part for part, value in described.items() if part in stored and stored[part] != value]
    return parts[0].partition(",")[0] if parts else None


def _of_batches(batches: Batches) -> str | None:
    """All of an array's bytes, and what can be seen of a stream without reading it.

    A script that is not seeded shuffles its files and rows anew each time, so in a stream their order does not count.
    """
    if batches.user_sharded:
        return None
    if isinstance(batches, Arrays):
        return identity.of_tensors(leaves_of(batches.tensors))
    source = batches.source
    if isinstance(source, tf.data.Dataset):
        return attributes.digest(list(map(_of_stage, _stages(source))))
    return None if source is None else attributes.digest(attributes.public(source), in_any_order=True)


def _stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    yield dataset
    for read in tf_private.dataset_parts(dataset)[2]:
        yield from _stages(read)


def _of_stage(dataset: tf.data.Dataset) -> list[Any]:
    arguments, functions, _ = tf_private.dataset_parts(dataset)
    counted = [value for name, value in sorted(arguments.items()) if not name.startswith(INCIDENTAL)]
    leaves = [one for value in counted for one in (value if isinstance(value, list) else [value])]
    tensors = [one for one in leaves if isinstance(one, tf.Tensor) and one.dtype not in (tf.resource, tf.variant)]
    kind, flags = type(dataset).__name__, [one for one in leaves if isinstance(one, bool | int | float)]
    if "TensorSlice" in kind and tensors and tensors[0].shape[0]:
        with tf.device("CPU:0"):
            rows = tf.concat([tf.fingerprint(tf.reshape(one, [len(one), -1])) for one in tensors], 1)
        contents = attributes.digest(rows, in_any_order=True)
    else:
        contents = identity.of_tensors(tensors)
    return [kind, flags, contents, list(map(fingerprint.of_graph, functions))]


def variables_of(dataset: tf.data.Dataset) -> list[tf.Variable]:
    """That its functions read, such as the level of a curriculum."""
    graphs = [graph for stage in _stages(dataset) for graph in tf_private.dataset_parts(stage)[1]]
    return [variable for graph in graphs for variable in probe.variables_in(graph)]
