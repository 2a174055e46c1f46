"""AutoGraph for the user's own code, which Keras 3 traces without it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.internals import keras_private, tf_private
from trainer.internals.patching import patched

# What tracing raises on `if tensor`, and on `range(tensor)`.
SYMPTOMS = (tf.errors.OperatorNotAllowedInGraphError, TypeError)
HOOKS = (
    *("call", "function", "activation", "compute_mask"),  # of a layer
    *("compute_loss", "compute_metrics", "train_step", "test_step", "predict_step"),  # of a model
    *("fn", keras_private.METRIC_FUNCTION, "update_state"),  # of a loss or metric
)


@contextmanager
def converted(model: keras.Model, loop_limit: int | None) -> Iterator[None]:
    with ExitStack() as stack:
        if loop_limit:
            stack.enter_context(tf_private.autograph_loops(functools.partial(_bounded_loop, loop_limit)))
        for owner, hook in user_code(model):
            stack.enter_context(patched(owner, **{hook: _convert(getattr(owner, hook))}))
        yield


def _bounded_loop(limit: int, test: Callable, body: Callable, start: Nest, **options: Any) -> Nest:
    """XLA keeps each iteration for the gradient, in room that it sets aside beforehand. A loop that is cut short
    gives NaN, which stops the run."""
    options.pop("return_same_structure")
    # Without a number to carry the NaN, the loop keeps its true length, and XLA refuses it if it needs a bound.
    if options.get("maximum_iterations") is not None or not any(map(_is_float, tf.nest.flatten(start))):
        return tf.while_loop(test, body, start, **options)
    results = tf.while_loop(test, body, start, **options | {"maximum_iterations": limit})
    poison = tf.where(test(*results), float("nan"), 0.0)
    return tf.nest.map_structure(lambda x: x + tf.cast(poison, x.dtype) if _is_float(x) else x, results)


def _is_float(value: Nest) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


def user_code(model: keras.Model) -> list[tuple[object, str]]:
    owners = [*keras_private.layers_of(model), *keras_private.losses_of(model), *model.metrics]
    owners += [inner for metric in model.metrics for inner in getattr(metric, "metrics", [])]
    return [(owner, hook) for owner in owners for hook in HOOKS if _is_users(getattr(owner, hook, None))]


def _is_users(function: object) -> bool:
    return inspect.isroutine(function) and (function.__module__ or "").split(".")[0] not in ("keras", "tensorflow")


def _convert(function: Callable) -> Callable:
    try:
        converted = tf.autograph.to_graph(function)
    except Exception:
        # No source to convert. If this function has the control flow, tracing it says so.
        return function
    return converted.__get__(function.__self__) if inspect.ismethod(function) else converted
