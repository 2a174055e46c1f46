"""What a model's own `train_step`, `test_step` or `compute_metrics` returned for the last batch."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.compiler import variable_outside_trace
from trainer.engine.progress import Logs


def flattened(logs: dict[str, Any]) -> dict[str, Any]:
    """As Keras shows them: the entries of a dict inside take its place."""
    flat: dict[str, Any] = {}
    for key, value in logs.items():
        flat |= flattened(value) if isinstance(value, dict) else {} if value is None else {key: value}
    return flat


def is_number(value: tf.Tensor) -> bool:
    return value.shape.rank == 0 and value.dtype != tf.string


def plain(value: Nest) -> Any:
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    return float(array.item()) if array.size == 1 and array.dtype.kind not in "OSU" else array


class Returned:
    """Keeps them in variables, so that they outlast the compiled loop. `numbers` are those that the run's state has."""

    def __init__(self, numbers: dict[str, keras.Variable]) -> None:
        self.names: set[str] | None = None  # as they were returned, once the step is traced
        self._keys: list[str] = []
        self._numbers = dict(numbers)
        # XLA cannot change a variable's shape, so an array has one for each, and a note of which was written last.
        self._arrays: dict[str, tuple[tf.Variable, dict[str, tf.Variable]]] = {}

    def keep(self, logs: dict[str, Any]) -> None:
        flat = flattened(logs)
        self.names, self._keys = set(logs), list(flat)
        for key, value in flat.items():
            value = tf.convert_to_tensor(value)
            if not is_number(value):
                self._keep_array(key, value)
                continue
            if key not in self._numbers:
                with tf.init_scope():
                    self._numbers[key] = variable_outside_trace(0.0)
            self._numbers[key].assign(tf.cast(value, tf.float32))

    def _keep_array(self, key: str, value: tf.Tensor) -> None:
        shape = value.shape if value.shape.is_fully_defined() else tf.TensorShape(None)
        with tf.init_scope():
            if key not in self._arrays:
                self._arrays[key] = (variable_outside_trace(0, dtype=tf.int64), {})
            last, by_shape = self._arrays[key]
            if str(shape) not in by_shape:
                zeros = tf.zeros(shape if shape.rank is not None else [], value.dtype)
                by_shape[str(shape)] = variable_outside_trace(zeros, shape=shape)
        by_shape[str(shape)].assign(value)
        last.assign(list(by_shape).index(str(shape)))

    def read(self, copy_of: Callable) -> Logs:
        def value(key: str) -> tf.Variable:
            if key not in self._arrays:
                return copy_of(self._numbers[key])
            last, by_shape = self._arrays[key]
            return list(by_shape.values())[int(last.numpy())]

        return {key: plain(value(key)) for key in self._keys or self._numbers}
