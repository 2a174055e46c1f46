"""Whether the batch that a compiled step diverged on is finite when the model runs as it is written."""

import keras
import numpy as np
import tensorflow as tf

from trainer.aliases import Batch
from trainer.compilation.compiler import Compiler
from trainer.compilation.plan import Plan
from trainer.engine.session import Session
from trainer.internals import keras_private


def is_finite_eagerly(session: Session, batch: Batch) -> bool:
    """False where that cannot be told: a model's own step has spoilt its weights, and other workers have moved on."""
    model, devices = session.model, session.devices
    if session.state.own_step or devices.workers > 1 or session.accumulation > 1:
        return False
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    try:
        with session.aside(), session.replicas.on(0), Compiler(model, Plan(run_eagerly=True), devices).tracing():
            with tf.GradientTape() as tape:
                loss = keras_private.compute_loss(model, x, y, keras_private.call_model(model, x, True), weights, True)
            gradients = tape.gradient(loss, model.trainable_weights)
    except tf.errors.OpError:
        return False
    values = [getattr(one, "values", one) for one in (loss, *gradients) if one is not None]
    return all(np.isfinite(np.asarray(one, "float64")).all() for one in values)
