"""A table's text column, for a preset that classifies texts."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.aliases import Nest
from trainer.data import paths, text_files, tokens
from trainer.data.examples import Description, Examples, Inputs, split
from trainer.data.table_columns import Table
from trainer.data.table_files import key
from trainer.data.tables import opened, read_target, unused_columns
from trainer.errors import BadInput

TABLES = (".csv", ".tsv", ".parquet", ".pq")
PROSE_WORDS = 3  # a column with as many words in a cell, on average, is more than names or categories
PREDICTED_AT_ONCE = 16


def labelled_texts(
    path: str,
    target: object,
    ignore: list[object],
    categorical: list[object],
    task: str | None,
    validation_fraction: float,
    seed: int | None,
    text: text_files.Names = None,
    length: int | None = None,
    drop_unlabelled: bool = False,
    balance_classes: bool = False,
    trained_on: Description | None = None,
    **reading: Any,
) -> Examples:
    if text_files.is_json_lines(Path(str(path))):
        raise BadInput(f"data=csv reads CSV or Parquet, and {path} is JSON. Save it as one of those.")
    if balance_classes:
        raise BadInput("data.balance_classes does not work with model=preset. Leave it out.")
    file = opened(paths.existing(path), reading, trained_on)
    y, labelled, description = read_target(file, target, categorical, task, trained_on, drop_unlabelled)
    target = description.encoding["target"]
    columns = text_files.listed(trained_on.encoding["text"] if trained_on else text)
    columns = list(map(file.find, columns)) or [_obvious_column(file, [target, *categorical, *ignore])]
    if target in columns:
        raise BadInput(f"data.text and data.target both name {target}. Name another column as the text.")
    texts, splits = _texts(file, columns), [labelled[part] for part in split(len(labelled), validation_fraction, seed)]
    description.source = "preset_table"
    description.encoding["text"] = columns

    def preprocess(model: keras.Model) -> Examples:
        description.input_shape = [tokens.set_length(model, length)]
        rows = _token_rows(model, texts)
        train, validation = (
            tokens.TokenRows(model, [rows[row] for row in part], y[part], seed) if len(part) else None
            for part in splits
        )
        return Examples(train, validation, description)

    return Examples(splits[0], splits[1], description, preprocess=preprocess)


def _obvious_column(file: Table, left_out: list[object]) -> str:
    """The one that is named text, else the only one with words, else the only one with sentences."""
    others = set(map(file.find, left_out))
    names = [name for name in file.names if name not in others]
    if named := [name for name in names if key(name) == "text"]:
        return named[0]
    names = [name for name in names if any(letter.isalpha() for value in file.text(name).values for letter in value)]
    if not names:
        raise BadInput(f"{file.path} has no column of text. Check its separator, or train it with model=mlp.")
    prose = [name for name in names if np.mean([len(one.split()) for one in _texts(file, [name])]) >= PROSE_WORDS]
    if len(names := prose or names) > 1:
        raise BadInput(
            f"{file.path} has text in the columns {', '.join(names)}. "
            f"Choose one with data.text={names[0]}, or join them with 'data.text=[{','.join(names)}]'."
        )
    return names[0]


def _texts(file: Table, columns: list[str]) -> list[str]:
    return ["\n".join(row) for row in zip(*(file.text(name).strings() for name in columns), strict=True)]


def _token_rows(task: keras.Model, texts: list[str]) -> list[np.ndarray]:
    """As the preset's preprocessor cuts and marks them, without its padding."""
    rows = []
    for part in itertools.batched(texts, tokens.TEXTS_AT_ONCE, strict=False):
        x = task.preprocessor(list(part))
        ids = np.asarray(x["token_ids"])
        real = np.asarray(x["padding_mask"], bool) if "padding_mask" in x else np.ones_like(ids, bool)
        rows += [row[: len(row) - padding].copy() for row, padding in zip(ids, real[:, ::-1].argmax(1), strict=True)]
    return rows


def read_inputs(source: Path | str, description: Description, task: keras.Model) -> tuple[Inputs, dict[str, list]]:
    """A table with the columns that it was trained on, a file with a text on each line, or one text."""
    columns, encoding = text_files.listed(description.encoding["text"]), description.encoding["encoding"]
    others = {}
    if isinstance(source, str):
        texts = [text_files.composed(source)]
    elif source.suffix.lower() in TABLES:
        file = opened(source, {}, description, keep_empty_rows=True)
        texts, others = _texts(file, list(map(file.find, columns))), unused_columns(file, columns, description)
    else:
        texts = text_files.each_text(source, encoding, columns)
    rows = tokens.TokenRows(task, _token_rows(task, texts), np.zeros(len(texts)))
    return rows.in_order(PREDICTED_AT_ONCE), others | {"text": texts}


def serving_inputs(description: Description, task: keras.Model) -> tuple[Nest, Callable]:
    return tf.TensorSpec([None], tf.string, "text"), task.preprocessor
