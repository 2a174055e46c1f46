"""Splitting a stream's batches and copying them to each GPU in the background, while earlier steps run."""

import functools
import warnings
from collections.abc import Callable

import tensorflow as tf

from trainer.aliases import Batch, Nest
from trainer.data.batches import map_present, without_autotuning
from trainer.devices import Devices, on_host
from trainer.feeds import resident
from trainer.feeds.shards import split
from trainer.internals import tf_private

BATCHES_AHEAD = 2
unconverted = tf.autograph.experimental.do_not_convert


def can_prefetch(spec: Nest, devices: Devices) -> bool:
    """Strings, and the indices of ragged and sparse tensors, are needed on the host."""
    dense = all(isinstance(one, tf.TensorSpec) and one.dtype != tf.string for one in tf.nest.flatten(spec))
    return devices.kind == "GPU" and dense


class Prefetcher:
    """Reads on from where an iterator on the host stands, so looking at the data and resuming need not know of it."""

    def __init__(self, devices: Devices, sharded: bool) -> None:
        # Building the pipeline traces a dozen functions, which would otherwise happen in every epoch.
        self._start = tf.function(functools.partial(_pipeline, devices, sharded), autograph=False)

    def __call__(self, iterator: tf.data.Iterator) -> list[tf.data.Iterator]:
        """An iterator of each local replica's rows, on its device, with int32 widened."""
        with on_host(), warnings.catch_warnings(action="ignore", category=UserWarning):  # of options in a graph
            iterators, dealer = self._start(iterator)
        iterators[0].dealer = dealer  # which must live as long as they do
        return iterators


def _pipeline(devices: Devices, sharded: bool, iterator: tf.data.Iterator) -> tuple[list[tf.data.Iterator], object]:
    def parts(batch: Batch) -> list[Batch]:
        shards = split(map_present(resident.widened, batch), devices, sharded)
        return [shard.batch if devices.replicas == 1 else shard.own_rows() for shard in shards]

    def in_turn(batch: Batch) -> tf.data.Dataset:
        return functools.reduce(tf.data.Dataset.concatenate, map(tf.data.Dataset.from_tensors, parts(batch)))

    with on_host():
        sources, dealer = [_rest_of(iterator).flat_map(unconverted(in_turn))], None
        if len(devices.names) > 1:
            # It could deal to the GPUs themselves, but would then fetch a number from each for every batch.
            dealer, hands = tf_private.dealt(without_autotuning(sources[0]), len(devices.names))
            sources = [_rest_of(hand).map(unconverted(lambda batch: batch)) for hand in hands]
        copied = [source.apply(_copy_to(device)) for source, device in zip(sources, devices.names, strict=True)]
    iterators = []
    for dataset, device in zip(copied, devices.names, strict=True):
        with tf.device(device):
            iterators.append(iter(without_autotuning(dataset.prefetch(BATCHES_AHEAD))))
    return iterators, dealer


def _copy_to(device: str) -> Callable:
    return lambda dataset: tf.data.experimental.copy_to_device(device)(without_autotuning(dataset))


def _rest_of(iterator: tf.data.Iterator) -> tf.data.Dataset:
    """What the iterator has yet to give, each element in a tuple of one."""
    upcoming = tf.data.Dataset.from_tensors(0).repeat().map(unconverted(lambda _: iterator.get_next_as_optional()))
    return upcoming.take_while(unconverted(lambda one: one.has_value())).map(
        unconverted(lambda one: (one.get_value(),))
    )
