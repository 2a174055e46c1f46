"""The optimizer, loss and metrics: as configured, else the model's own, else what suits the data."""

import keras

from trainer.aliases import Json, Nest
from trainer.config import targets
from trainer.config.schema import Config
from trainer.data.examples import Description
from trainer.errors import BadInput
from trainer.internals import keras_private
from trainer.models.hooks import has_own

KEPT = ("loss", "loss_weights", "metrics", "weighted_metrics")


def compile_model(
    model: keras.Model, config: Config, data: Description | None, y_pred: Nest, updates: int | None
) -> None:
    optimizer = make_optimizer(config, updates)
    if type(model).compile is not keras.Model.compile and model.compiled:
        # Only the user's own `compile` knows what it takes.
        return
    own = keras_private.compile_arguments(model) if model.compiled else {}
    loss, metrics = _usual_loss(data, y_pred) if data else (None, None)
    if has_own(model, "train_step") or has_own(model, "compute_loss"):
        metrics = None
    elif not (loss or config.loss or own.get("loss")):
        raise BadInput("The loss does not follow from this data. Set loss=NAME, or compile the model yourself.")
    chosen = {"loss": loss, "metrics": metrics} if not own.get("loss") else {}
    chosen |= {key: value for key, value in own.items() if key in KEPT and value is not None}
    if config.loss is not None:
        chosen["loss"] = _loss(targets.build(config.loss), y_pred)
    if config.metrics is not None:
        listed = config.metrics if isinstance(config.metrics, list | dict) else [config.metrics]
        chosen["metrics"] = (
            [_metric(one) for one in targets.build(listed)] if isinstance(listed, list) else targets.build(listed)
        )
    model.compile(optimizer, **chosen)


def gives_logits(y_pred: Nest) -> bool:
    values = keras.ops.convert_to_numpy(keras.ops.cast(y_pred, "float32"))
    if keras_private.is_activated(y_pred):
        return False
    # One output that is no sigmoid's is a logit. Several are probabilities if they add up to 1.
    return values.shape[-1] == 1 or values.min() < 0 or abs(values.sum(-1) - 1).max() > 1e-2


def _usual_loss(data: Description, y_pred: Nest) -> tuple[Json, Json]:
    if keras.tree.is_nested(y_pred):
        return None, None
    if data.task == "regression":
        return "mse", ["mae"]
    logits = bool(gives_logits(y_pred))
    if y_pred.shape[-1] == 1:
        accuracy = keras.metrics.BinaryAccuracy("accuracy", threshold=0.0 if logits else 0.5)
        return keras.losses.BinaryCrossentropy(from_logits=logits), [accuracy]
    kind = keras.losses.CategoricalCrossentropy if data.one_hot else keras.losses.SparseCategoricalCrossentropy
    return kind(from_logits=logits), ["accuracy"]


def _loss(chosen: Json, y_pred: Nest) -> keras.Loss:
    if not isinstance(chosen, str):
        return chosen
    try:
        found = keras.losses.get(chosen)
    except ValueError:
        raise BadInput(f"loss={chosen} is not in keras.losses. Try mse or sparse_categorical_crossentropy.") from None
    # By name alone, Keras takes a cross-entropy's input for probabilities, which would silently misread logits.
    name = getattr(found, "name", None) or found.__name__
    if name.endswith("crossentropy") and not keras.tree.is_nested(y_pred):
        return getattr(keras.losses, name.title().replace("_", ""))(from_logits=bool(gives_logits(y_pred)))
    return chosen


def _metric(chosen: Json) -> keras.Metric:
    if isinstance(chosen, str) and chosen not in ("accuracy", "acc"):
        try:
            keras.metrics.get(chosen)
        except ValueError:
            raise BadInput(f"metrics: {chosen} is not in keras.metrics. Try accuracy or mae.") from None
    return chosen


def make_optimizer(config: Config, updates: int | None) -> keras.Optimizer:
    settings = {key: value for key, value in config.optimizer.items() if value is not None}
    rate = settings.get("learning_rate")
    rate = float(rate) if isinstance(rate, int) else rate
    if config.schedule.get("_target_"):
        rate = targets.build(config.schedule, learning_rate=rate, initial_learning_rate=rate, updates=updates)
    try:
        return targets.build(settings | {"learning_rate": rate})
    except ValueError as error:
        if not settings["_target_"].startswith("keras."):
            raise
        raise BadInput(f"{settings['_target_']} cannot be made as configured: {error}") from None
