"""Which of Keras's methods a model replaces."""

import keras


def has_own(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)
