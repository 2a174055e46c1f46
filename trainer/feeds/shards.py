"""Each replica's rows of a batch."""

from typing import NamedTuple

import tensorflow as tf

from trainer.aliases import Batch, Rows
from trainer.data.batches import leaves_of, map_present, rows_of
from trainer.devices import Devices


class Shard(NamedTuple):
    """One replica's rows of a batch. With no rows, `batch` only gives the tracer a structure."""

    batch: Batch
    rows: Rows

    def own_rows(self) -> Batch:
        return map_present(lambda leaf: leaf[: self.rows], self.batch)


def shard_bounds(rows: Rows, devices: Devices, sharded: bool = False) -> list[tuple[Rows, Rows, Rows]]:
    """For each local replica: its first row, how many to read, and how many of those are its own (all, or none).

    A `sharded` batch has this worker's rows alone.
    """
    local = len(devices.names)
    first, parts = (0, local) if sharded else (devices.first_replica, devices.replicas)
    smaller, larger = (min, max) if isinstance(rows, int) else (tf.minimum, tf.maximum)
    bounds = []
    for part in range(first, first + local):
        start, end = ((rows * edge + parts - 1) // parts for edge in (part, part + 1))
        bounds.append((smaller(start, rows - 1), larger(end - start, 1), end - start))
    return bounds


def split(batch: Batch, devices: Devices, sharded: bool) -> list[Shard]:
    rows = rows_of(batch)
    if (len(devices.names) if sharded else devices.replicas) == 1:
        return [Shard(batch, rows)]

    def cut(first: Rows, count: Rows) -> Batch:
        return map_present(lambda leaf: leaf[first : first + count], batch)

    return [Shard(cut(first, count), own) for first, count, own in shard_bounds(rows, devices, sharded)]


def shapes_of(shards: list[Shard], devices: Devices) -> list[tf.Tensor]:
    """Of every leaf. Each is asked where it is, or it would be copied to be measured."""
    shapes: list[tf.Tensor] = []
    for shard, device in zip(shards, devices.names, strict=True):
        with tf.device(device):
            shapes += map(tf.shape, leaves_of(shard.batch))
    return shapes
