"""From the config to a model that fits the data."""

import fnmatch
import zipfile
from pathlib import Path
from typing import Any

import keras

from trainer.aliases import Nest
from trainer.config import targets
from trainer.config.schema import Config, Train
from trainer.data import paths
from trainer.data.examples import Description
from trainer.devices import cudnn
from trainer.errors import BadInput
from trainer.internals import keras_private
from trainer.models import outputs, pretrained

LORA_FIRST_FACTORS = ("lora_kernel_a", "lora_embeddings_a")


def build(config: Config, data: Description | None) -> keras.Model:
    for module in config.imports:
        targets.resolve(module)
    target = config.model["_target_"]
    if data is None and target.startswith("trainer.") and not target.endswith("saved"):
        raise BadInput("The built-in models take one array or tensor and one label. Use model=custom for this data.")
    offered: dict[str, Any] = {"data": data}
    if data:
        offered |= {"input_shape": tuple(data.input_shape), "outputs": data.outputs, "num_classes": data.outputs}
    model = targets.build(config.model, **offered)
    if not isinstance(model, keras.Model):
        raise BadInput(f"{target} returned a {type(model).__name__}. It must return a keras.Model.")
    return outputs.suited(model, config, data)


def check_fit(model: keras.Model, data: Description, x: Nest) -> Nest:
    """Returns the model's output for the batch `x`."""
    try:
        wanted = model.input_shape if isinstance(model, keras.Sequential | keras.Function) else None
    except AttributeError:
        wanted = None
    if isinstance(wanted, tuple) and not _shapes_fit(wanted[1:], got := tuple(x.shape[1:])):
        raise BadInput(f"The model takes examples shaped {wanted[1:]}, and the data's are {got}. Change one of them.")
    if isinstance(wanted, dict | list) and len(wanted) > 1 and not keras.tree.is_nested(x):
        raise BadInput(
            f"The model takes {len(wanted)} inputs, and the data has one. Use data=custom, or to go on from "
            "a fine-tuned preset, model=preset with train.initial_weights=RUN."
        )
    with cudnn.generic_loops(model):
        y_pred = keras_private.call_model(model, x, training=False)
    width = getattr(y_pred, "shape", [None])[-1]
    if width is None or keras.tree.is_nested(y_pred):
        return y_pred
    if data.task != "regression" and data.outputs > max(width, 2):
        raise BadInput(
            f"The label {data.outputs - 1} is out of range for a model with {width} outputs. Give it {data.outputs}."
        )
    if (data.task == "regression" or data.one_hot) and width != data.outputs:
        raise BadInput(f"The model has {width} outputs, and each target has {data.outputs} numbers. Make them alike.")
    return y_pred


def _shapes_fit(wanted: tuple, got: tuple) -> bool:
    """Keras adds or drops a last axis of 1."""
    return any(
        len(one) == len(wanted) and all(size in (None, own) for size, own in zip(wanted, one, strict=True))
        for one in (got, (*got, 1), got[:-1] if got[-1:] == (1,) else got)
    )


def load_weights(model: keras.Model, path: Path) -> None:
    """From a file, or from a run's folder."""
    if path.is_dir():
        path = path / "model.weights.h5" if (path / "model.weights.h5").exists() else path / "model.keras"
    pretrained.require_intact(path)
    paths.existing(path)
    try:
        model.load_weights(path)
    except (ValueError, OSError, zipfile.BadZipFile) as error:
        raise BadInput(f"The weights in {path} do not fit the model: {str(error).splitlines()[0]}") from None


def adapt(model: keras.Model, train: Train) -> None:
    """Start from other weights, and freeze layers."""
    if train.initial_weights:
        # Loading sets both of LoRA's factors to zero, and then neither would ever get a gradient.
        factors = [(weight, weight.numpy()) for weight in model.weights if weight.name in LORA_FIRST_FACTORS]
        load_weights(model, Path(train.initial_weights).expanduser())
        for weight, value in factors:
            weight.assign(value)
    layers = keras_private.layers_of(model)[1:]
    for pattern in train.freeze:
        matching = [layer for layer in layers if fnmatch.fnmatchcase(layer.name, pattern)]
        if not matching:
            names = ", ".join(layer.name for layer in layers[:30])
            raise BadInput(f"train.freeze: no layer matches {pattern}. The layers are {names}.")
        for layer in matching:
            layer.trainable = False
