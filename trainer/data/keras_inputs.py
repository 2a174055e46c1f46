"""From whatever `Model.fit` accepts as data to batches, through Keras's own adapters."""

import inspect
import itertools
import os
import random
import types

import keras
import numpy as np
import tensorflow as tf

from trainer.aliases import UserData
from trainer.data.batches import Arrays, Batches, Stream
from trainer.devices import on_host
from trainer.errors import BadInput
from trainer.internals import keras_private


def adapted(x: UserData, shuffle: bool = False, **arguments: UserData) -> Batches:
    """`arguments` are `Model.fit`'s about data: y, sample_weight, class_weight, batch_size and steps_per_epoch."""
    leaves = keras.tree.flatten(x) if keras.tree.is_nested(x) or hasattr(x, "shape") else []
    if any(getattr(leaf, "shape", (1,))[:1] == (0,) for leaf in leaves):
        raise BadInput("The data has no rows.")
    reorders = isinstance(x, keras.utils.PyDataset) and x.num_batches is not None
    source = _arguments_of(x) if inspect.isgenerator(x) else x  # before Keras's adapter starts it
    with on_host():
        adapter = keras_private.data_adapter(x, shuffle=shuffle and (reorders or bool(leaves)), **arguments)
        packed, batch_size = keras_private.array_inputs(adapter) or (None, 0)
        if batch_size and not any(isinstance(leaf, tf.SparseTensor) for leaf in keras.tree.flatten(packed)):
            return Arrays.of(packed, batch_size, shuffle, copy=True)  # as Keras does, so later edits are not seen
        stream = _stream(x, adapter)
    stream.source = source
    # A PyDataset's workers stop between epochs, and a read at that moment fails if the pass is not over.
    threaded = isinstance(x, keras.utils.PyDataset) and (x.workers > 1 or x.use_multiprocessing)
    stream.reads_ahead = not (threaded and (arguments.get("steps_per_epoch") or stream.steps is None))
    return stream


def _arguments_of(generator: UserData) -> types.SimpleNamespace:
    """The arrays and paths that it was called with, if it has yet to start."""
    is_new = inspect.getgeneratorstate(generator) == inspect.GEN_CREATED
    given = inspect.getgeneratorlocals(generator) if is_new else {}
    return types.SimpleNamespace(
        **{name: one for name, one in given.items() if isinstance(one, np.ndarray | str | os.PathLike)}
    )


def _stream(x: UserData, adapter: keras_private.DataAdapter) -> Stream:
    dataset = adapter.get_tf_dataset()
    if not isinstance(dataset, tf.data.Dataset):
        raise BadInput("The dataset is distributed already. Pass the tf.data.Dataset itself, with global batches.")
    # A generator gives its batches once, but Keras's adapter would serve the first two again on every pass.
    empty = dataset.take(0)
    passes = iter([dataset]) if inspect.isgenerator(x) else itertools.repeat(dataset)
    return Stream(
        lambda _: next(passes, empty),
        adapter.num_batches,
        endless=bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY),
        restarts=not inspect.isgenerator(x),
        replays=isinstance(x, tf.data.Dataset),
        hooks=_AdapterHooks(adapter),
    )


class _AdapterHooks:
    """A `PyDataset` is told of each epoch, and its workers start and stop with it."""

    def __init__(self, adapter: keras_private.DataAdapter) -> None:
        self._adapter = adapter

    def begin(self, passes: int, seed: int) -> None:
        keras_private.start_adapter_at(self._adapter, random.Random(seed).randrange(2**30) + passes)
        self._adapter.on_epoch_begin()

    def end(self, complete: bool) -> None:
        if complete:
            self._adapter.on_epoch_end()
        else:
            keras_private.abandon_epoch(self._adapter)
