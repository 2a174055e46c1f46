"""From whatever `Model.fit` accepts as data to a feed."""

import inspect
import itertools
import math
import random
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer import private
from trainer.devices import Devices
from trainer.engine.batches import map_present, rows_of
from trainer.engine.feed import ArrayFeed, Feed, fits_on_device, shuffled
from trainer.engine.stream import StreamFeed
from trainer.errors import BadInput


def feed_for(devices: Devices, x: Any, seed: int | None, **arguments: Any) -> Feed:
    """`arguments` are `Model.fit`'s, and a `seed` asks for shuffling. `x` may also map a pass's number to its data."""
    if callable(x) and not isinstance(x, keras.utils.PyDataset):
        steps = int(x(0).cardinality())
        return StreamFeed(x, steps if steps > 0 else None, devices)
    leaves = keras.tree.flatten(x) if keras.tree.is_nested(x) or hasattr(x, "shape") else []
    if any(getattr(leaf, "shape", (1,))[:1] == (0,) for leaf in leaves):
        raise BadInput("The data has no rows.")
    reorders = isinstance(x, keras.utils.PyDataset) and x.num_batches is not None
    adapter = private.data_adapter(x, shuffle=seed is not None and (reorders or bool(leaves)), **arguments)
    packed, batch_size = private.array_inputs(adapter) or (None, 0)
    if batch_size and not any(isinstance(leaf, tf.SparseTensor) for leaf in keras.tree.flatten(packed)):
        return _array_feed(packed, batch_size, seed, devices)
    hooks = _AdapterHooks(adapter, seed)
    dataset = adapter.get_tf_dataset()
    if not isinstance(dataset, tf.data.Dataset):
        raise BadInput("The dataset is distributed already. Pass the tf.data.Dataset itself, with global batches.")
    # A generator gives its batches once, but Keras's adapter would serve the first two again on every pass.
    empty = dataset.take(0)
    passes = iter([dataset]) if inspect.isgenerator(x) else itertools.repeat(dataset)
    feed = StreamFeed(
        lambda _: next(passes, empty), adapter.num_batches, devices, hooks, replay=isinstance(x, tf.data.Dataset)
    )
    feed.restarts = not inspect.isgenerator(x)
    feed.endless = bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY)
    return feed


class _AdapterHooks:
    """A `PyDataset` is told of each epoch, and its workers start and stop with it."""

    def __init__(self, adapter: Any, seed: int | None) -> None:
        self._adapter = adapter
        self._offset = random.Random(seed or 0).randrange(2**30)

    def begin(self, passes: int) -> None:
        private.start_adapter_at(self._adapter, self._offset + passes)
        self._adapter.on_epoch_begin()

    def end(self) -> None:
        self._adapter.on_epoch_end()


def _array_feed(packed: Any, batch_size: int, seed: int | None, devices: Devices) -> Feed:
    with tf.device("CPU:0"):
        arrays = map_present(_tensor, keras.tree.lists_to_tuples(packed))
    if fits_on_device(arrays, devices):
        return ArrayFeed(arrays, batch_size, seed, devices)
    rows = int(rows_of(arrays))

    def gathered(passes: int) -> tf.data.Dataset:
        batches = tf.data.Dataset.from_tensor_slices(shuffled(rows, seed, passes)).batch(batch_size)
        return batches.map(lambda picked: map_present(lambda x: tf.gather(x, picked), arrays), 2).prefetch(2)

    numeric = all(isinstance(leaf, tf.Tensor) and leaf.dtype != tf.string for leaf in tf.nest.flatten(arrays))
    device = devices.names[0] if numeric and devices.replicas == 1 else None
    feed = StreamFeed(gathered, math.ceil(rows / batch_size), devices, prefetch_to=device)
    feed.arrays = arrays
    return feed


class _Borrowed:
    """TensorFlow copies a NumPy array before converting it, which copies again. It converts this one only."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self._array


def _tensor(array: Any) -> Any:
    if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
        return tf.constant(_Borrowed(array))
    return array if isinstance(array, tf.RaggedTensor) else tf.convert_to_tensor(array)
