"""Keras's commonest optimizers by one op a weight, with the same formula.

Keras spells Adam out in some forty ops a weight. Those are more than half of a typical step's graph, so they take most
of the time of tracing and compiling it, and outside XLA they pass over each weight ten times. Adam has an op of
TensorFlow's and a kernel of ours. RMSprop and SGD with momentum have only the kernel.
"""

import functools
from contextlib import AbstractContextManager, nullcontext

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers import SGD, Adam, RMSprop

from trainer.engine.shares import Gradient
from trainer.internals import keras_private
from trainer.internals.patching import patched
from trainer.kernels import bridge
from trainer.models.hooks import is_users

# The op takes `1 - beta` in float32, where Keras rounds after subtracting. For the default 0.999 that is 1.3e-5.
LARGEST_BETA_ERROR = 2e-5

_as_float = functools.partial(keras.ops.cast, dtype="float32")


def _formula(optimizer: keras.Optimizer) -> str | None:
    """The name of the kernel that does what its `update_step` does."""
    update_step = None if is_users(optimizer) else getattr(optimizer.update_step, "__func__", None)
    if update_step is Adam.update_step and not optimizer.amsgrad:
        betas = (optimizer.beta_1, optimizer.beta_2)
        is_exact = _are_numbers(*betas, optimizer.epsilon) and all(
            abs(float(np.float32(beta)) - beta) <= LARGEST_BETA_ERROR * (1 - beta) for beta in betas
        )
        return "adam" if is_exact else None
    if update_step is RMSprop.update_step and _are_numbers(optimizer.rho, optimizer.epsilon, optimizer.momentum):
        return None if optimizer.centered or optimizer.momentum else "rmsprop"
    if update_step is SGD.update_step and _are_numbers(optimizer.momentum):
        return "momentum" if optimizer.momentum else None
    return None


def _are_numbers(*settings: object) -> bool:
    return all(isinstance(one, float | int) for one in settings)


def for_one_update(optimizer: keras.Optimizer, on_kernels: bool = False) -> AbstractContextManager:
    """Around one call of `apply`. An eager step, and any other optimizer, stays as it is written."""
    # Under a strategy, replicas are traced in threads that would take each other's patch away.
    formula = None if tf.executing_eagerly() or tf.distribute.has_strategy() else _formula(optimizer)
    if not formula or not (on_kernels or formula == "adam"):
        return nullcontext()
    as_written, shared = optimizer.update_step, dict[bool, tf.Tensor | dict[str, tf.Tensor]]()
    # Our kernel decays a weight in the same pass.
    decay = optimizer.weight_decay if on_kernels else None

    def update_step(gradient: Gradient, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        is_plain = isinstance(gradient, tf.Tensor) and tf.TensorSpec(variable.shape).is_compatible_with(gradient)
        decays = decay is not None and keras_private.decays(optimizer, variable)
        lost = tf.cast(decay, variable.dtype) * tf.cast(learning_rate, variable.dtype) if decays else 0.0
        if not (is_plain and variable.dtype == tf.float32):
            if decays:
                variable.assign_sub(variable * lost)
            return as_written(gradient, variable, learning_rate)
        if decays not in shared:
            rate = _as_float(learning_rate)
            shared[decays] = (
                tf.stack([*_for_kernel(formula, optimizer, rate), lost]) if on_kernels else _for_op(optimizer, rate)
            )
        handles = [one.handle for one in (variable, *keras_private.moments(optimizer, variable))]
        if on_kernels:
            bridge.op("update", formula)(*handles, tf.reshape(gradient, [-1]), shared[decays])
        else:
            tf.raw_ops.ResourceApplyAdam(var=handles[0], m=handles[1], v=handles[2], grad=gradient, **shared[decays])
        return None

    return patched(optimizer, update_step=update_step, weight_decay=optimizer.weight_decay if decay is None else None)


def _for_kernel(formula: str, optimizer: keras.Optimizer, rate: tf.Tensor) -> list[tf.Tensor | float]:
    """The scalars that it takes before the decay."""
    if formula == "adam":
        return [_corrected(optimizer, rate), 1.0 - optimizer.beta_1, 1.0 - optimizer.beta_2, float(optimizer.epsilon)]
    if formula == "rmsprop":
        return [rate, float(optimizer.rho), 1.0 - optimizer.rho, float(optimizer.epsilon)]
    return [rate, float(optimizer.momentum), float(optimizer.nesterov)]


def _for_op(adam: Adam, rate: tf.Tensor) -> dict[str, tf.Tensor]:
    """The arguments of TensorFlow's Adam. With powers of 0, it leaves the correction of the bias to us."""
    settings = {"beta1": adam.beta_1, "beta2": adam.beta_2, "epsilon": adam.epsilon, "beta1_power": 0, "beta2_power": 0}
    return {"lr": _corrected(adam, rate)} | {name: tf.constant(value, tf.float32) for name, value in settings.items()}


def _corrected(adam: Adam, rate: tf.Tensor) -> tf.Tensor:
    """For the bias of moments that start at zero."""
    beta1, beta2, step = _as_float(adam.beta_1), _as_float(adam.beta_2), _as_float(adam.iterations + 1)
    return rate * tf.sqrt(1 - beta2**step) / (1 - beta1**step)
