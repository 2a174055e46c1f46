"""Refusing by name a configured loss or metric that would end in a traceback at the first step."""

import keras
import tensorflow as tf

from trainer.aliases import Json, Nest
from trainer.data.examples import Description
from trainer.errors import BadInput, suggest


def refuse_unknown_outputs(key: str, by_output: Json, model: keras.Model) -> None:
    """Keras takes a functional model's keys, or the names of its last layers."""
    if not (isinstance(by_output, dict) and "_target_" not in by_output and isinstance(model, keras.Function)):
        return
    names = list(dict.fromkeys([*(model.output if isinstance(model.output, dict) else ()), *model.output_names]))
    if unknown := [name for name in by_output if name not in names]:
        raise BadInput(f"{key}: the model has no output {unknown[0]}. {suggest(unknown[0], names)}")


def refuse_misfit(key: str, chosen: Json, data: Description, y_pred: Nest) -> None:
    """Tries a copy of one of Keras's own on a few examples. The user's own keep their traceback."""
    if not (isinstance(chosen, keras.Loss | keras.Metric) and type(chosen).__module__.startswith("keras.")):
        return
    if keras.tree.is_nested(y_pred) or data.task == "next_token" or len(y_pred.shape) != 2:
        return
    width, is_sparse = y_pred.shape[1], data.task == "classification" and not data.one_hot
    # A row more than there are outputs, so that labels cannot be broadcast along the wrong axis.
    labels = keras.ops.zeros((width + 1,), "int32")
    outputs = keras.ops.take(y_pred, labels, 0)
    y = keras.ops.zeros_like(outputs) if not is_sparse else labels if width > 1 else labels[:, None]
    trial = type(chosen).from_config(chosen.get_config()) if isinstance(chosen, keras.Metric) else chosen
    try:
        trial(y, outputs)
    except ValueError, TypeError, tf.errors.InvalidArgumentError:
        targets, remedy = f"labels of {data.outputs} classes", f"{'sparse_' * is_sparse}categorical_crossentropy"
        if data.task == "regression":
            targets, remedy = "numbers", "mse or mae"
        elif key == "metrics":
            remedy = "accuracy; trainer evaluate --per-class gives precision, recall and F1"
        raise BadInput(f"{key}: {chosen.name} does not fit {targets} and {width} outputs. Try {remedy}.") from None
