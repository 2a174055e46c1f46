"""KerasHub's pretrained models, as the task that the data calls for. KerasHub is imported only when one is used."""

from pathlib import Path
from types import ModuleType

import keras
import numpy as np

from trainer.data.examples import Description
from trainer.errors import BadInput, first_line, suggest
from trainer.internals import keras_private, preset_files
from trainer.models import pretrained

# By `Description.source`: KerasHub's class, and that in words.
TASKS = {
    "preset_text": ("CausalLM", "a causal language model, which data=text needs"),
    "preset_table": ("TextClassifier", "a text classifier, which data=csv needs"),
    "preset_images": ("ImageClassifier", "an image classifier, which data=images needs"),
}


def keras_hub() -> ModuleType:
    try:
        import keras_hub
    except ImportError as error:
        raise BadInput(
            f"model=preset needs KerasHub ({first_line(error)}). Install it: pip install 'keras-fast-trainer[hub]'."
        ) from None
    return keras_hub


def preset(
    data: Description, name: str, lora_rank: int | None, lora_layers: str | list[str] | None = None
) -> keras.Model:
    task = _load(_located(str(name)), data)
    if data.source == "preset_images" and task.preprocessor.image_converter is None:
        task.preprocessor.image_converter = _image_converter(_located(str(name)))
    if lora_rank:
        _enable_lora(task.backbone, lora_rank, [lora_layers] if isinstance(lora_layers, str) else lora_layers)
    return task


def restored(file: Path) -> keras.Model:
    """A run's model, with its tokenizer or image converter. It needs nothing of the preset that it came from."""
    keras_hub()
    return pretrained.saved(str(file))


def _located(name: str) -> str:
    known, folder = keras_hub().models.Backbone.presets, Path(name).expanduser()
    if "://" in name:
        return name
    if folder.is_dir():
        return str(folder.resolve())
    if name not in known:
        advice = f"For a model on Hugging Face, write hf://{name}." if name.count("/") == 1 else "Check the path."
        advice = advice if "/" in name else suggest(name, known)
        raise BadInput(f"model.name={name} is no folder, and no preset of KerasHub's. {advice}")
    return name


def _load(name: str, data: Description) -> keras.Model:
    kind, in_words = TASKS[data.source]
    head = {} if data.task == "next_token" else {"num_classes": data.outputs}
    try:
        task = getattr(keras_hub().models, kind).from_preset(name, **head)
    except MemoryError, BadInput:
        raise
    except Exception as error:  # each place that presets come from, and each format, has errors of its own
        if "Unable to find a subclass" in str(error):
            raise BadInput(f"KerasHub cannot use {name} as {in_words}. Name another preset.") from None
        remedy = "Check the name, the network and your access" if "://" in name or "/" not in name else "Save it again"
        raise BadInput(f"The preset {name} cannot be loaded: {first_line(error).rstrip('.')}. {remedy}.") from error
    if task.preprocessor is None:
        raise BadInput(f"The preset {name} was saved without its preprocessor. Save it again with one.")
    return task


def _image_converter(name: str) -> keras.Layer:
    """KerasHub leaves out how a model from Hugging Face wants its pixels scaled."""
    settings = preset_files.read_json(name, "preprocessor_config.json") or {}
    if not {"image_mean", "image_std"} <= settings.keys():
        raise BadInput(f"The preset {name} does not say how to scale pixels. Save it again with an image converter.")
    mean, deviation = np.array(settings["image_mean"]), np.array(settings["image_std"])
    scale = settings.get("rescale_factor", 1 / 255) / deviation
    return keras_hub().layers.ImageConverter(scale=scale.tolist(), offset=(-mean / deviation).tolist())


def _enable_lora(backbone: keras.Model, rank: int, names: list[str] | None) -> None:
    """KerasHub freezes the whole backbone even where no layer has one of the names."""
    layers = keras_private.layers_of(backbone)[1:]
    known = list(dict.fromkeys(layer.name for layer in layers if hasattr(layer, "enable_lora")))
    if unknown := [name for name in names or [] if name not in known]:
        raise BadInput(f"model.lora_layers: LoRA fits no layer named {unknown[0]}. {suggest(str(unknown[0]), known)}")
    if not (names or set(known) & set(backbone.default_lora_layer_names())):
        raise BadInput(
            f"{type(backbone).__name__} has no query or value layers for model.lora_rank. "
            f"Leave that out, or name others in model.lora_layers, such as [{','.join(known[-2:])}]."
        )
    backbone.enable_lora(rank, names or None)
