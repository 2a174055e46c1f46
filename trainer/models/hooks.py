"""Where a model, an optimizer or a callback runs the user's code in place of Keras's."""

import keras


def has_own(owner: keras.Model | keras.Optimizer, method: str) -> bool:
    base = keras.Model if isinstance(owner, keras.Model) else keras.Optimizer
    return getattr(getattr(owner, method), "__func__", None) is not getattr(base, method)


def has_own_objective(model: keras.Model) -> bool:
    """Then its outputs need not be answers to the data's targets."""
    return has_own(model, "train_step") or has_own(model, "compute_loss")


def is_users(thing: object) -> bool:
    """Whether its class is none of Keras's."""
    return not type(thing).__module__.startswith("keras.")


def applies_its_own_way(optimizer: keras.Optimizer) -> bool:
    """Such an optimizer is given each batch's gradients as they are, since it may repair or count them."""
    return has_own(optimizer, "apply_gradients") or (is_users(optimizer) and has_own(optimizer, "apply"))


def runs_users_code(callback: keras.callbacks.Callback) -> bool:
    return is_users(callback) or isinstance(callback, keras.callbacks.LambdaCallback)
