"""From raw files to a CSV of predictions."""

import csv
import os
import re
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
from trainer.data import paths, text_files
from trainer.data.batches import without_autotuning
from trainer.data.examples import Inputs
from trainer.devices import cudnn, on_host
from trainer.errors import BadInput
from trainer.inference.assessing import BATCH_VALUES
from trainer.inference.generating import Sampling, continuations
from trainer.inference.kernel_plan import kernel_plan
from trainer.inference.trained import Trained
from trainer.models.outputs import gives_logits, probabilities
from trainer.storage import files

FILE_NAME = re.compile(r"\S*(/\S*|\.[a-zA-Z]\w*)|.*\.(txt|jsonl?|csv|tsv|parquet)")


def write_predictions(
    trained: Trained, given: str, output: Path | None, sampling: Sampling | None = None, every_class: bool = False
) -> None:
    kind = trained.description.source if trained.description else "arrays"
    source = _file_or_text(given, kind)
    if sampling and kind != "preset_text":
        raise BadInput("--max-tokens and --temperature are for a language model of model=preset. Leave them out.")
    if every_class and (not trained.description or trained.description.task == "regression" or kind == "preset_text"):
        raise BadInput("--probabilities is for a classifier that the command line trained. Leave it out.")
    with trained.devices.on_first():
        columns = (
            _generated(trained, source, sampling) if kind == "preset_text" else _predicted(trained, source, every_class)
        )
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


def _file_or_text(given: str, kind: str) -> Path | str:
    path = Path(os.path.expanduser(given))
    # A mistyped file name must not pass for a prompt.
    if kind in ("preset_text", "preset_table") and not (given and (path.exists() or FILE_NAME.fullmatch(given))):
        return given
    return paths.existing(path, folder=path.is_dir() and kind in ("images", "preset_images"))


def _generated(trained: Trained, source: Path | str, sampling: Sampling | None) -> dict[str, Any]:
    data = trained.config.data
    if isinstance(source, Path):
        prompts = text_files.each_text(source, data["encoding"], data.get("text"))
    else:
        prompts = [text_files.composed(source)]
    texts = continuations(trained.model, prompts, sampling or Sampling(), trained.config.seed)
    return {"text": list(map(as_text, prompts)), "prediction": list(map(as_text, texts))}


def _predicted(trained: Trained, source: Path | str, every_class: bool) -> dict[str, Any]:
    with on_host():
        x, columns = trained.source.read_inputs(source, *trained.source_arguments)
    is_prompt = trained.description and trained.description.source == "text"
    positions = columns.pop("position") if is_prompt else None
    with cudnn.where_it_runs(trained.model, trained.devices.names[0]):
        answers = _predictions(trained, x, positions, every_class)
    copied = {
        as_text(name) + " (input)" * (name in answers): list(map(as_text, cells)) for name, cells in columns.items()
    }
    return copied | answers


def as_text(value: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_number = value.lstrip("+-").replace(".", "", 1).isdecimal()
    return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number else value


def _batches(x: Inputs) -> Iterator[Nest]:
    if isinstance(x, tf.data.Dataset):
        yield from (batch[0] for batch in without_autotuning(x))
        return
    rows = max(BATCH_VALUES // x[0].size, 32)
    yield from (x[start : start + rows] for start in range(0, len(x), rows))


def _predictions(trained: Trained, x: Inputs, positions: list[int] | None, every_class: bool) -> dict[str, Any]:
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
    some = keras.tree.map_structure(lambda leaf: leaf[:2], next(_batches(x)))
    chances = probabilities(outputs, gives_logits(model(some, training=False)))
    names = list(map(str, description.class_names or range(chances.shape[1])))
    shown = {"probability": chances.max(-1)}
    shown |= {f"probability_{name}": own for name, own in zip(names, chances.T, strict=False) if every_class}
    answers = {"prediction": np.array(list(map(as_text, names)), object)[chances.argmax(-1)]}
    return answers | {name: own.round(6).astype(str).tolist() for name, own in shown.items()}
