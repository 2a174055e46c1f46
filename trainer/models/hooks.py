"""Which of Keras's methods a model or an optimizer replaces."""

import keras


def has_own(owner: keras.Model | keras.Optimizer, method: str) -> bool:
    base = keras.Model if isinstance(owner, keras.Model) else keras.Optimizer
    return getattr(getattr(owner, method), "__func__", None) is not getattr(base, method)


def is_users(thing: object) -> bool:
    """Whether its class is none of Keras's."""
    return not type(thing).__module__.startswith("keras.")


def applies_its_own_way(optimizer: keras.Optimizer) -> bool:
    """Such an optimizer is given each batch's gradients as they are, since it may repair or count them."""
    return has_own(optimizer, "apply_gradients") or (is_users(optimizer) and has_own(optimizer, "apply"))
