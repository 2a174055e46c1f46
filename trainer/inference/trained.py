"""A run's model, with the record of how its inputs were made."""

import importlib
from dataclasses import fields
from types import ModuleType

import keras
import tensorflow as tf

from trainer.config import targets
from trainer.config.presets import uses_preset
from trainer.config.schema import Config
from trainer.data.examples import Description
from trainer.data.table_reading import Reading
from trainer.devices import Devices, cudnn
from trainer.errors import BadInput
from trainer.models import assembly, presets, pretrained
from trainer.storage.run_folder import RunFolder

SOURCES = ("arrays", "tables", "images", "text", *presets.TASKS)


class Trained:
    """A finished run, opened for use."""

    def __init__(self, folder: RunFolder, config: Config, devices: Devices) -> None:
        self.folder, self.config, self.devices = folder, config, devices
        self.description = self._description()
        with devices.on_first():
            self.model = self._model()

    def _description(self) -> Description | None:
        file = self.folder.data_file
        if (description := Description.read(file)) is None:
            if str(self.folder.config()["data"].get("_target_")).startswith("trainer."):
                raise BadInput(f"{file} is missing. Restore it from a copy.")
            return None
        if description.source not in SOURCES:
            raise BadInput(f"{file} is damaged. Restore it from a copy.")
        # A new file may be written in another way, or have its text under another name.
        keys = ("text", *(one.name for one in fields(Reading))) if "encoding" in description.encoding else ()
        description.encoding |= {key: value for key in keys if (value := self.config.data.get(key)) is not None}
        if description.source in ("tables", "preset_table"):  # earlier releases did not note it
            description.encoding.setdefault("target", self.config.data.get("target"))
        return description

    def _model(self) -> keras.Model:
        folder, target = self.folder, self.config.model.get("_target_", "trainer.")
        if uses_preset(self.config):
            return presets.restored(folder.model_file)
        if target.startswith("trainer.") and folder.model_file.exists():
            for module in self.config.imports:
                targets.resolve(module)
            return pretrained.saved(str(folder.model_file))
        if not self.config.model:
            raise BadInput(f"{folder.path} holds weights alone. Load {folder.weights_file.name} into your own model.")
        # Built again by the user's function, which works for any layer, registered with Keras or not.
        model = assembly.build(self.config, self.description)
        if not model.built:
            with cudnn.generic_loops(model):
                model(self._some_input())
        assembly.load_weights(model, folder.path)
        return model

    def _some_input(self) -> tf.Tensor:
        if self.description is None:
            raise BadInput(f"{self.config.model['_target_']} must return a built model. Call it once on a batch.")
        shape = [1, *(size or 1 for size in self.description.input_shape)]
        return keras.ops.zeros(shape, self.input_dtype)

    @property
    def input_dtype(self) -> str:
        return "int32" if self.description and self.description.vocabulary else "float32"

    @property
    def source_arguments(self) -> tuple:
        """For the source's `read_inputs` and `serving_inputs`. A preset's preprocessing is part of the model."""
        return (self.description, self.model) if uses_preset(self.config) else (self.description,)

    @property
    def source(self) -> ModuleType:
        """The module that reads this model's raw inputs."""
        return importlib.import_module(f"trainer.data.{self.description.source if self.description else 'arrays'}")
