"""The Keras callbacks that the config asks for."""

import sys
from typing import Any

import keras

from trainer.config import targets
from trainer.config.presets import uses_lora
from trainer.config.schema import Config
from trainer.errors import BadInput
from trainer.models.frozen_base import WithoutBase


def configured_callbacks(config: Config) -> list[keras.callbacks.Callback]:
    given = config.callbacks or []
    if isinstance(given, dict):
        given = [given] if "_target_" in given else list(given.values())
    callbacks = targets.build(given) if isinstance(given, list) else [given]
    if not all(isinstance(callback, keras.callbacks.Callback) for callback in callbacks):
        raise BadInput("callbacks must list Keras callbacks, such as [{_target_: keras.callbacks.TerminateOnNaN}].")
    train = config.train
    if train.patience is not None or train.keep_best:
        patience = sys.maxsize if train.patience is None else train.patience
        kind = LoraStopping if uses_lora(config) else Stopping
        callbacks.append(kind(train.monitor, patience=patience, restore_best_weights=train.keep_best))
    return callbacks


class Stopping(keras.callbacks.EarlyStopping):
    """Keras only warns of a metric that does not exist, and then never stops."""

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if self.monitor not in logs:
            raise BadInput(f"train.monitor={self.monitor} is not logged. Choose from: {', '.join(logs)}.")
        super().on_epoch_end(epoch, logs)


class LoraStopping(Stopping):
    """Its best weights go into every checkpoint, so they leave out the frozen ones too."""

    def set_model(self, model: keras.Model) -> None:
        super().set_model(WithoutBase(model))
