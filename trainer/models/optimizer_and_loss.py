"""The optimizer, loss and metrics: as configured, else the model's own, else what suits the data."""

import keras

from trainer.aliases import Json, Nest, Record
from trainer.config import targets
from trainer.config.presets import uses_preset
from trainer.config.schema import ASKED, Config
from trainer.data.examples import Description
from trainer.errors import BadInput
from trainer.internals import keras_private
from trainer.models import own_compile
from trainer.models.hooks import has_own, has_own_objective
from trainer.models.misfits import refuse_misfit, refuse_unknown_outputs
from trainer.models.outputs import TARGET_UNITS, gives_logits, with_standard_gradients

KEPT = ("loss", "loss_weights", "metrics", "weighted_metrics")
ACCURACY = ("accuracy", "acc")  # which Keras resolves by the shapes
PER_TOKEN = "mean_with_sample_weight"


def compile_model(
    model: keras.Model, config: Config, data: Description | None, y_pred: Nest, updates: int | None
) -> None:
    """A config without an optimizer compiles the model for scoring, with one that needs no memory."""
    optimizer = make_optimizer(config, updates) if config.optimizer else keras.optimizers.SGD()
    own_compile.refuse_unused_optimizer(model, config)
    if not has_own_objective(model):
        refuse_unknown_outputs("loss", config.loss, model)
        refuse_unknown_outputs("metrics", config.metrics, model)
    if data and uses_preset(config):
        model.compile(optimizer, **_preset_objective(config, data, y_pred))
    elif has_own(model, "compile") and model.compiled:
        _amend(model, config, optimizer, y_pred)
    else:
        model.compile(optimizer, **_objective(model, config, data, y_pred))
    if data and y_pred is not None and not has_own_objective(model):
        _refuse_misfits(model, config, data, y_pred)


def _objective(model: keras.Model, config: Config, data: Description | None, y_pred: Nest) -> Record:
    own = keras_private.compile_arguments(model) if model.compiled else {}
    loss, metrics = _usual_loss(data, y_pred) if data else (None, None)
    if has_own_objective(model):
        metrics = None
    elif not (loss or config.loss or own.get("loss")):
        raise BadInput("The loss does not follow from this data. Set loss=NAME, or compile the model yourself.")
    chosen = {"loss": loss, "metrics": metrics} if not own.get("loss") else {}
    chosen |= {key: value for key, value in own.items() if key in KEPT and value is not None}
    chosen |= _configured(config, y_pred)
    if model.layers and (units := model.layers[-1]).name == TARGET_UNITS:
        loss = _as_instance(chosen["loss"])
        chosen["loss"] = with_standard_gradients(loss, units) if isinstance(loss, keras.Loss) else loss
    return chosen


def _as_instance(loss: Json, **options: object) -> Json:
    """Of the class for one of Keras's names."""
    if not isinstance(loss, str):
        return loss
    found = keras.losses.get(loss)
    name = (getattr(found, "name", None) or found.__name__).replace("_", "")
    kinds = {own.lower(): kind for own, kind in vars(keras.losses).items() if isinstance(kind, type)}
    return kinds[name](**options) if name in kinds else loss


def _refuse_misfits(model: keras.Model, config: Config, data: Description, y_pred: Nest) -> None:
    compiled = keras_private.compile_arguments(model)
    if config.loss is not None:
        refuse_misfit("loss", _as_instance(compiled["loss"]), data, y_pred)
    for one in compiled["metrics"] if config.metrics and isinstance(compiled["metrics"], list | tuple) else ():
        refuse_misfit("metrics", keras.metrics.get(one) if one not in ACCURACY else one, data, y_pred)


def _preset_objective(config: Config, data: Description, y_pred: Nest) -> Record:
    if data.task != "next_token":
        loss, metrics = _usual_loss(data, y_pred)
        return {"loss": loss, "metrics": metrics} | _configured(config, y_pred)
    # Padding has no weight. KerasHub's own loss would count it among the tokens, and so would a metric without weights.
    chosen = _configured(config, y_pred, reduction=PER_TOKEN)
    return {
        "loss": chosen.get("loss", keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=PER_TOKEN)),
        "weighted_metrics": chosen.get("metrics", [keras.metrics.SparseCategoricalAccuracy("accuracy")]),
    }


def _amend(model: keras.Model, config: Config, optimizer: keras.Optimizer, y_pred: Nest) -> None:
    """Changes what the user has set in a model that its own `compile` has prepared, and nothing else."""
    own_compile.refuse_unused_objective(model, config)
    changes = _configured(config, y_pred) | ({"optimizer": optimizer} if own_compile.optimizer_keys(config) else {})
    if not changes:
        return
    own = keras_private.compile_arguments(model) | {"optimizer": model.optimizer}
    if "metrics" in changes and own["weighted_metrics"] and not own["metrics"]:  # as a language model has them
        changes["weighted_metrics"], changes["metrics"] = changes["metrics"], None
    loss = model.loss
    # Keras's, since the model's would need its other arguments again. What it has stored stays.
    keras.Model.compile(model, **own | changes)
    model.loss = changes.get("loss", loss)


def _configured(config: Config, y_pred: Nest, **loss_options: str) -> Record:
    """The arguments of `compile` that the config's `loss` and `metrics` give."""
    chosen: Record = {}
    if config.loss is not None:
        chosen["loss"] = _loss(targets.build(config.loss), y_pred, **loss_options)
    if config.metrics is not None:
        listed = config.metrics if isinstance(config.metrics, list | dict) else [config.metrics]
        chosen["metrics"] = (
            [_metric(one) for one in targets.build(listed)] if isinstance(listed, list) else targets.build(listed)
        )
    return chosen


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


def _loss(chosen: Json, y_pred: Nest, **options: str) -> keras.Loss:
    if not isinstance(chosen, str):
        return chosen
    try:
        found = keras.losses.get(chosen)
    except ValueError:
        raise BadInput(f"loss={chosen} is not in keras.losses. Try mse or sparse_categorical_crossentropy.") from None
    # By name alone, Keras takes a cross-entropy's input for probabilities, which would silently misread logits.
    name = getattr(found, "name", None) or found.__name__
    if name.endswith("crossentropy") and y_pred is not None and not keras.tree.is_nested(y_pred):
        return _as_instance(chosen, from_logits=bool(gives_logits(y_pred)), **options)
    return chosen


def _metric(chosen: Json) -> keras.Metric:
    if isinstance(chosen, str) and chosen not in ACCURACY:
        try:
            keras.metrics.get(chosen)
        except ValueError:
            raise BadInput(f"metrics: {chosen} is not in keras.metrics. Try accuracy or mae.") from None
    return chosen


def make_optimizer(config: Config, updates: int | None) -> keras.Optimizer:
    settings = {key: value for key, value in config.optimizer.items() if value is not None and key != ASKED}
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
