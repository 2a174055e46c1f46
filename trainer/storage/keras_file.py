"""The trained model in a run's folder."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import keras

from trainer.internals.patching import patched
from trainer.storage import files
from trainer.storage.run_folder import RunFolder


def without_optimizer(task: keras.Model) -> AbstractContextManager[None]:
    """A KerasHub task compiles itself with a new Adam as it is loaded, which LoRA's slots would not fit."""
    return patched(task, compiled=False, optimizer=keras.optimizers.Adam())


def save(model: keras.Model, folder: RunFolder, info: Callable[[str], None]) -> None:
    try:
        with files.replacing(folder.model_file) as draft:
            model.save(draft)
    except NotImplementedError, TypeError:
        with files.replacing(folder.weights_file) as draft:
            model.save_weights(draft)
        info(f"The model has a part without get_config(), so its weights alone are saved, as {folder.weights_file}.")
