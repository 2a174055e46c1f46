"""What a model's outputs mean, and making them suit the loss and metrics that were asked for."""

import re

import keras
import numpy as np

from trainer.aliases import Nest
from trainer.config import targets
from trainer.config.schema import Config
from trainer.data.examples import Description
from trainer.internals import keras_private

TARGET_UNITS = "target_units"  # the last layer of a built-in regression
# Keras's losses and metrics that take one probability per example, by their names without underscores.
BINARY = re.compile(r"binary.*|auc|bce|precision|recall|(true|false)(posi|nega)tives|\w+at(precision|recall|s\w+ity)")


def gives_logits(y_pred: Nest) -> bool:
    values = keras.ops.convert_to_numpy(keras.ops.cast(y_pred, "float32"))
    if keras_private.is_activated(y_pred):
        return False
    # One output that is no sigmoid's is a logit. Several are probabilities if they add up to 1.
    return values.shape[-1] == 1 or values.min() < 0 or abs(values.sum(-1) - 1).max() > 1e-2


def probabilities(outputs: np.ndarray, logits: bool) -> np.ndarray:
    """One per class, also for a model with a single output."""
    if outputs.shape[-1] == 1:
        outputs = np.concatenate([np.zeros_like(outputs) if logits else 1 - outputs, outputs], -1)
    if not logits:
        return outputs
    powers = np.exp(outputs - outputs.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _asks_for_binary(config: Config) -> bool:
    asked = [config.loss, *(config.metrics if isinstance(config.metrics, list) else [config.metrics])]
    names = [targets.short_name(one.get("_target_") if isinstance(one, dict) else one) for one in asked]
    # Whoever tells Keras of logits has made the model and the objective agree.
    told = any(isinstance(one, dict) and one.get("from_logits") for one in asked)
    return not told and any(BINARY.fullmatch(name.lower().replace("_", "")) for name in names)


def suited(model: keras.Model, config: Config, data: Description | None) -> keras.Model:
    """For `auc` and its like, a model of two classes ends in the second class's probability. No weight is added."""
    if not (data and data.task == "classification" and data.outputs == 2 and not data.one_hot):
        return model
    is_plain = type(model) is keras.Sequential or type(model).__name__ == "Functional"
    if not (_asks_for_binary(config) and is_plain and model.built and len(model.outputs) == len(model.inputs) == 1):
        return model
    given, output = model.inputs[0], model.outputs[0]
    sample = model(keras.ops.ones([1, *(size or 1 for size in given.shape[1:])], given.dtype), training=False)
    logits = gives_logits(sample)
    if output.shape[1:] == (2,):
        output = output if logits else keras.ops.log(output + keras.config.epsilon())
        output = output[:, 1:] - output[:, :1]
    elif output.shape[1:] != (1,) or not logits:
        return model
    return keras.Model(given, keras.layers.Activation("sigmoid", name="second_class")(output), name=model.name)


def with_standard_gradients(loss: keras.Loss, units: keras.layers.Rescaling) -> keras.Loss:
    """Keeps the loss in the target's units, and gives it the gradients that it has on a standardised target.

    Otherwise SGD diverges on large targets, Adam's squares overflow, and its epsilon swamps small ones.
    """
    mean, scale = (np.array([part], "float32") for part in (units.offset, units.scale))
    call = loss.call
    usual = float(np.mean(call(*map(keras.ops.convert_to_tensor, (mean + scale, mean)))))

    def standardised(y_true: Nest, y_pred: Nest) -> Nest:
        values = call(y_true, y_pred)
        fixed = keras.ops.stop_gradient(values)
        return fixed + (values - fixed) / usual

    # On the instance, so that the saved model names Keras's own loss.
    if 0 < usual < np.inf:
        loss.call = standardised
    return loss
