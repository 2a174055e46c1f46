"""Models that exist already: Keras's applications, and saved ones."""

import inspect
import shlex
import sys
import zipfile
import zlib
from pathlib import Path

import keras

from trainer.data import paths
from trainer.data.examples import Description
from trainer.errors import BadInput, suggest
from trainer.models.builtin import finish

SMALLEST_SIDE = 32  # that most applications take


def application(data: Description, name: str, weights: str | None) -> keras.Model:
    known = dict(inspect.getmembers(keras.applications, inspect.isfunction))
    function = next((one for key, one in known.items() if key.lower() == str(name).lower()), None)
    if function is None:
        raise BadInput(f"model.name={name} is not in keras.applications. {suggest(str(name), known)}")
    shape = data.input_shape
    if len(shape) not in (2, 3) or shape[2:] not in ([], [1], [3]):
        raise BadInput(f"{name} takes grey or colour images, and the examples are shaped {tuple(shape)}.")
    inputs = keras.Input(shape)
    x = inputs if len(shape) == 3 else keras.layers.Reshape((*shape, 1))(inputs)
    x = keras.layers.Concatenate()([x] * 3) if x.shape[-1] == 1 else x
    if min(x.shape[1:3]) < SMALLEST_SIDE:
        x = keras.layers.Resizing(*(max(side, SMALLEST_SIDE) for side in x.shape[1:3]))(x)
    # Each family has its own way to scale pixels from 0 to 255.
    x = sys.modules[function.__module__].preprocess_input(x)
    try:
        body = function(include_top=False, weights=weights, input_shape=x.shape[1:], pooling="avg")
    except ValueError as error:
        raise BadInput(f"{name} does not fit the data: {error} Change data.size or model.weights.") from None
    return finish(function.__name__, inputs, body(x), data)


def require_intact(file: Path) -> None:
    """Of a .keras file. Keras reads weights in place, without the archive's checksums, so it may miss the damage."""
    if file.suffix != ".keras" or not file.is_file():
        return
    try:
        with zipfile.ZipFile(file) as archive:
            intact = "config.json" in archive.namelist() and archive.testzip() is None
    except zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError:
        intact = False
    if not intact:
        remedy = "or write one with model.save('model.keras')."
        if any(file.parent.glob("checkpoints/step-*")):
            remedy = f"or have it written again from the checkpoint: trainer resume {shlex.quote(str(file.parent))}"
        raise BadInput(f"{file} is damaged, or is not a .keras model. Restore it from a copy, {remedy}")


def saved(path: str) -> keras.Model:
    file = Path(str(path)).expanduser()
    file = file / "model.keras" if file.is_dir() else file
    require_intact(file)
    # Only this format has a safe mode; an .h5 model may hold code.
    if paths.existing(file).suffix != ".keras":
        raise BadInput(f"{file} is not a .keras model. Write one with model.save('model.keras').")
    try:
        return keras.saving.load_model(file, safe_mode=True)
    except (TypeError, ValueError, KeyError, OSError) as error:
        text = str(error)
        if "lambda" in text.lower() and "safe" in text:
            remedy = "It holds Python code in a Lambda layer, which is never run. Build it with model=custom instead."
        elif "Could not locate" in text or "could not be" in text:
            remedy = "Register its own classes with keras.saving.register_keras_serializable, and set imports=[MODULE]."
        else:
            remedy = text.splitlines()[0][:200]
        raise BadInput(f"{file} cannot be opened. {remedy}") from error
