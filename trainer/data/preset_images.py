"""A folder of images per class, for a preset that resizes and scales them its own way."""

from collections.abc import Callable
from pathlib import Path

import keras

from trainer.aliases import Nest
from trainer.data import images
from trainer.data.examples import Description, Examples, Inputs
from trainer.devices import HOST, Devices
from trainer.errors import BadInput

USUAL_SIDE = 224  # for a preset that takes any size, and names none


def labelled_images(
    path: str,
    size: int | list[int] | None,
    channels: int,
    augment: bool,
    validation_fraction: float,
    seed: int | None,
    trained_on: Description | None = None,
    devices: Devices = HOST,
    splits: bool = True,
) -> Examples:
    examples = images.image_folder(
        path, size or USUAL_SIDE, channels, augment, validation_fraction, seed, trained_on, devices, splits, keeps=False
    )
    description = examples.description
    assert description
    description.source, description.mean, description.variance = "preset_images", None, None

    def preprocess(task: keras.Model) -> Examples:
        *fixed, own_channels = task.input_shape[1:]
        if channels != own_channels:
            raise BadInput(f"This preset takes images with {own_channels} channels. Set data.channels={own_channels}.")
        sides = description.input_shape[:2]
        if size and all(fixed) and sides != fixed:
            raise BadInput(f"This preset takes images of {fixed[0]} by {fixed[1]} pixels only. Leave data.size out.")
        if not size:
            sides = fixed if all(fixed) else list(task.preprocessor.image_size or sides)
        task.preprocessor.image_size, description.input_shape = tuple(sides), [*sides, channels]
        train, validation = (
            part and part.converted_by(task.preprocessor, description.input_shape)
            for part in (examples.train, examples.validation)
        )
        return Examples(train, validation, description)

    return Examples(examples.train, examples.validation, description, preprocess=preprocess)


def read_inputs(path: Path, description: Description, task: keras.Model) -> tuple[Inputs, dict[str, list]]:
    return images.read_inputs(path, description, task.preprocessor)


def serving_inputs(description: Description, task: keras.Model) -> tuple[Nest, Callable]:
    return images.serving_inputs(description, task.preprocessor)
