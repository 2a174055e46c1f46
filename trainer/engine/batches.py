"""A batch, and each replica's rows of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.devices import Devices


class Shard(NamedTuple):
    """One replica's rows of a batch. With no rows, `batch` only gives the tracer a structure."""

    batch: Any
    rows: Any

    def own_rows(self) -> Any:
        return map_present(lambda leaf: leaf[: self.rows], self.batch)


def rows_of(batch: Any) -> Any:
    return keras.ops.shape(next(leaf for leaf in keras.tree.flatten(batch) if leaf is not None))[0]


def map_present(function: Callable, nest: Any) -> Any:
    """Optional inputs of a model are None."""
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), nest)


def shard_bounds(rows: Any, devices: Devices) -> list[tuple[Any, Any, Any]]:
    """For each local replica: its first row, how many to read, and how many of those are its own (all, or none)."""
    bounds = []
    for replica in range(devices.first_replica, devices.first_replica + len(devices.names)):
        start, end = ((rows * edge + devices.replicas - 1) // devices.replicas for edge in (replica, replica + 1))
        least, most = (min, max) if isinstance(rows, int) else (tf.minimum, tf.maximum)
        bounds.append((least(start, rows - 1), most(end - start, 1), end - start))
    return bounds
