"""Keras's Adam and AdamW by one op a weight, TensorFlow's or our kernel, with the same formula.

Keras spells the update out in some forty ops a weight. Those are more than half of a typical step's graph, so they
take most of the time of tracing and compiling it, and outside XLA they pass over each weight ten times.
"""

import functools
from contextlib import AbstractContextManager, nullcontext

import keras
import numpy as np
import tensorflow as tf

from trainer.engine.shares import Gradient
from trainer.internals import keras_private
from trainer.internals.patching import patched
from trainer.kernels import bridge
from trainer.models.hooks import is_users

# The op takes `1 - beta` in float32, where Keras rounds after subtracting. For the default 0.999 that is 1.3e-5.
LARGEST_BETA_ERROR = 2e-5


def _is_stock_adam(optimizer: keras.Optimizer) -> bool:
    if is_users(optimizer) or getattr(optimizer.update_step, "__func__", None) is not keras.optimizers.Adam.update_step:
        return False
    betas = (optimizer.beta_1, optimizer.beta_2)
    if optimizer.amsgrad or not all(isinstance(one, float | int) for one in (*betas, optimizer.epsilon)):
        return False
    return all(abs(float(np.float32(beta)) - beta) <= LARGEST_BETA_ERROR * (1 - beta) for beta in betas)


def for_one_update(optimizer: keras.Optimizer, on_kernels: bool = False) -> AbstractContextManager:
    """Around one call of `apply`. An eager step, and any other optimizer, stays as it is written."""
    # Under a strategy, replicas are traced in threads that would take each other's patch away.
    if tf.executing_eagerly() or tf.distribute.has_strategy() or not _is_stock_adam(optimizer):
        return nullcontext()
    as_written, shared, packed = optimizer.update_step, dict[str, tf.Tensor](), dict[bool, tf.Tensor]()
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
        mean, square = keras_private.adam_moments(optimizer, variable)
        shared.update(shared or _scalars(optimizer, learning_rate))
        if on_kernels:
            if decays not in packed:
                shares = (1.0 - optimizer.beta_1, 1.0 - optimizer.beta_2)
                packed[decays] = tf.stack([shared["lr"], *shares, shared["epsilon"], lost])
            handles = (variable.handle, mean.handle, square.handle)
            bridge.op("update", "adam")(*handles, tf.reshape(gradient, [-1]), packed[decays])
        else:
            tf.raw_ops.ResourceApplyAdam(var=variable.handle, m=mean.handle, v=square.handle, grad=gradient, **shared)
        return None

    return patched(optimizer, update_step=update_step, weight_decay=optimizer.weight_decay if decay is None else None)


def _scalars(adam: keras.optimizers.Adam, learning_rate: tf.Tensor) -> dict[str, tf.Tensor]:
    """The op's arguments that all weights share. With powers of 0, it leaves the correction of the bias to us."""
    as_float = functools.partial(keras.ops.cast, dtype="float32")
    beta1, beta2, step = as_float(adam.beta_1), as_float(adam.beta_2), as_float(adam.iterations + 1)
    rate, zero = as_float(learning_rate) * tf.sqrt(1 - beta2**step) / (1 - beta1**step), tf.zeros([])
    return {"lr": rate, "beta1": beta1, "beta2": beta2, "epsilon": as_float(adam.epsilon)} | dict.fromkeys(
        ("beta1_power", "beta2_power"), zero
    )
