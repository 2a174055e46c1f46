"""From raw files to a CSV of predictions."""

import csv
import sys
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.compiler import Compiler
from trainer.data import paths
from trainer.data.examples import Inputs
from trainer.devices import cudnn
from trainer.errors import BadInput
from trainer.inference.kernel_plan import kernel_plan
from trainer.inference.trained import Trained
from trainer.models.optimizer_and_loss import gives_logits
from trainer.storage import files

BATCH_VALUES = 2**17  # per call: many rows of a table, or a few images


def write_predictions(trained: Trained, source: Path, output: Path | None) -> None:
    description = trained.description
    source = paths.existing(source, folder=source.is_dir() and bool(description and description.source == "images"))
    x, columns = trained.source.read_inputs(source, description)
    positions = columns.pop("position", None)
    columns = {name: list(map(as_text, values)) for name, values in columns.items()}
    with trained.devices.on_first(), cudnn.where_it_runs(trained.model, trained.devices.names[0]):
        columns |= _predictions(trained, x, positions)
    with ExitStack() as stack:
        file: Any = sys.stdout
        try:
            if output:
                draft = stack.enter_context(files.replacing(output))
                file = stack.enter_context(draft.open("w", newline="", encoding="utf-8"))
        except OSError as error:
            raise BadInput(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))


def as_text(value: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_number = value.lstrip("+-").replace(".", "", 1).isdecimal()
    return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number else value


def _batches(x: Inputs) -> Iterator[Nest]:
    if isinstance(x, tf.data.Dataset):
        yield from (batch[0] for batch in x)
        return
    rows = max(BATCH_VALUES // x[0].size, 32)
    yield from (x[start : start + rows] for start in range(0, len(x), rows))


def _predictions(trained: Trained, x: Inputs, positions: list[int] | None) -> dict[str, Any]:
    model, description, plan = trained.model, trained.description, kernel_plan(trained)
    run = tf.function(model.predict_step, reduce_retracing=True)
    with Compiler(model, plan).tracing() if plan else nullcontext():
        batches = [run(batch) for batch in _batches(x)]
    if keras.tree.is_nested(batches[0]):
        raise BadInput("The model has several outputs, which one CSV cannot hold. Use trainer export.")
    outputs = np.concatenate([np.asarray(batch, "float32") for batch in batches])
    if positions is not None:
        outputs = outputs[np.arange(len(outputs)), positions]
    if description is None or description.task == "regression" or outputs.ndim > 2:
        labelled = description is not None and description.task != "regression"
        values = outputs.argmax(-1) if labelled else outputs.reshape(len(outputs), -1)
        names = ["prediction"] if values.shape[1] == 1 else [f"prediction_{n}" for n in range(values.shape[1])]
        return dict(zip(names, values.T.astype(str).tolist(), strict=True))
    chances = probabilities(outputs, gives_logits(model(next(_batches(x))[:2], training=False))).numpy()
    classes = np.array([as_text(str(name)) for name in description.class_names or range(chances.shape[1])], object)
    return {"prediction": classes[chances.argmax(-1)], "probability": chances.max(-1).round(6).astype(str).tolist()}


def probabilities(outputs: np.ndarray, logits: bool) -> tf.Tensor:
    """One per class, also for a model with a single output."""
    if outputs.shape[-1] > 1:
        return tf.nn.softmax(outputs) if logits else tf.convert_to_tensor(outputs)
    second = tf.sigmoid(outputs) if logits else outputs
    return tf.concat([1 - second, second], -1)
