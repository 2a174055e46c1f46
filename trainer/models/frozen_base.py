"""The pretrained weights under a LoRA run. They come from the preset again when it resumes, so it stores none."""

from typing import Any

import keras
import numpy as np

from trainer.config.presets import uses_lora
from trainer.config.schema import Config


def frozen_base(config: Config, model: keras.Model) -> list[keras.Variable]:
    return model.backbone.non_trainable_weights if uses_lora(config) else []


class WithoutBase:
    """Stands for the model before a callback that keeps copies of its weights."""

    def __init__(self, model: keras.Model) -> None:
        frozen = set(map(id, model.backbone.non_trainable_weights))
        vars(self).update(model=model, kept=[weight for weight in model.weights if id(weight) not in frozen])

    def get_weights(self) -> list[np.ndarray]:
        return [weight.numpy() for weight in self.kept]

    def set_weights(self, values: list[np.ndarray]) -> None:
        for weight, value in zip(self.kept, values, strict=True):
            weight.assign(value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.model, name, value)
