"""Taking the place of Keras's `fit` underneath whatever stands before it: a subclass's own, or a tracker's wrapper."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras

from trainer.internals import keras_private


def fit_replaced(train: Callable, only: keras.Model | None = None) -> AbstractContextManager:
    """`train(model, ...)` runs for every model, or for `only` that one."""

    def replace(body: Callable) -> Callable:
        def fit(model: keras.Model, *arguments: Any, **named: Any) -> keras.callbacks.History:
            return (train if only is None or model is only else body)(model, *arguments, **named)

        return fit

    return keras_private.body_replaced("fit", replace)


def must_go_through_own_fit(model: keras.Model) -> bool:
    """Unless that is who is calling us."""
    if not isinstance(model, keras.Model) or keras_private.is_stock(model, "fit"):
        return False
    methods = [vars(owner).get("fit") for owner in (model, *type(model).__mro__)]
    own = {getattr(inspect.unwrap(getattr(one, "func", one)), "__code__", None) for one in methods if one}
    frame = inspect.currentframe()
    while frame:
        if frame.f_code in own and any(value is model for value in frame.f_locals.values()):
            return False
        frame = frame.f_back
    return True
