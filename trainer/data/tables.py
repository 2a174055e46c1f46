"""A table's columns as a model's inputs and target."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.aliases import Nest, Record
from trainer.data import paths
from trainer.data.examples import Description, Examples, Inputs, split
from trainer.data.table_files import TableFile, Text, key
from trainer.errors import BadInput

# The rarer values of a column share one input with those that training never saw.
MAX_CATEGORIES = 64
# A target of whole numbers with more distinct values than this is an amount.
MAX_NUMBERED_CLASSES = 20


def table(
    path: str,
    target: object,
    ignore: list[object],
    categorical: list[object],
    task: str | None,
    decimal: str | None,
    encoding: str,
    validation_fraction: float,
    seed: int | None,
    trained_on: Description | None = None,
) -> Examples:
    """`trained_on` gives the statistics and categories of an earlier run, for scoring its model."""
    file = TableFile(paths.existing(path), encoding, decimal)
    target = file.find(target)
    left_out, named = {target, *map(file.find, ignore)}, set(map(file.find, categorical))
    train, validation = split(file.rows, validation_fraction, seed)
    y, description = read_target(file, target, "classification" if target in named else task, trained_on)
    if trained_on:
        columns = trained_on.encoding["columns"]
        read = [_read(file, column) for column in columns]
    else:
        names = [name for name in file.names if name not in left_out]
        if not names:
            raise BadInput(f"{path} has no column but {target} to learn from. Check its separator.")
        numbers = [None if name in named else file.numbers(name) for name in names]
        read = [file.text(name) if found is None else found for name, found in zip(names, numbers, strict=True)]
        columns = [_learn(name, values, train) for name, values in zip(names, read, strict=True)]
    splits = [(_encode(columns, read, rows), y[rows]) for rows in (train, validation)]
    description.input_shape = [splits[0][0].shape[1]]
    description.source, description.encoding = "tables", {"columns": columns, "encoding": encoding, "decimal": decimal}
    return Examples(splits[0], splits[1] if len(validation) else None, description)


def read_target(
    file: TableFile, name: str, task: str | None, known: Description | None
) -> tuple[np.ndarray, Description]:
    task = known.task if known else task
    numbers = None if task == "classification" else file.numbers(name, required=task == "regression")
    if numbers is not None:
        _require_all(file, name, np.isnan(numbers))
        distinct = np.unique(numbers)
        if task == "regression" or len(distinct) > MAX_NUMBERED_CLASSES or (distinct != np.round(distinct)).any():
            return numbers.astype("float32")[:, None], Description([], 1, "regression")
    text = file.text(name)
    _require_all(file, name, text.codes < 0)
    spelled = {_category(value): value for value in reversed(text.values)}
    names = known.class_names or [] if known else [spelled[one] for one in sorted(spelled, key=_numerically)]
    if len(names) < 2:
        raise BadInput(f"{file.path}: column {name} has only the value {names[0]}, so there is nothing to learn.")
    labels = _codes(text, [_category(one) for one in names])
    if (labels == len(names)).any():
        value = text.values[text.codes[np.argmax(labels == len(names))]]
        raise BadInput(f"{file.path}: the model was not trained on the class {value}. Drop those rows.")
    return labels.astype("int32"), Description([], len(names), "classification", class_names=names)


def _require_all(file: TableFile, name: str, missing: np.ndarray) -> None:
    if missing.any():
        raise BadInput(f"{file.path}: data row {missing.argmax() + 1} has no {name}. Fill it in, or drop the row.")


def _category(value: str) -> str:
    """Spreadsheets and people vary the letter case, and write the code 3 as 3.0."""
    whole, _, zeros = value.replace(",", ".").partition(".")
    return whole if whole.lstrip("-").isdigit() and zeros in ("0", "00") else key(value)


def _numerically(category: str) -> tuple[float, str]:
    return (int(category) if category.removeprefix("-").isdecimal() else np.inf, category)


def _codes(text: Text, categories: list[str]) -> np.ndarray:
    """Each row's place among `categories`; one past them if it is missing or another."""
    places = {category: place for place, category in enumerate(categories)}
    return np.array([places.get(_category(value), len(places)) for value in text.values] + [len(places)])[text.codes]


def _learn(name: str, values: np.ndarray | Text, train: np.ndarray) -> Record:
    """How to encode a column, from the training rows alone."""
    if isinstance(values, Text):
        every = sorted({_category(value) for value in values.values})
        counts = np.bincount(_codes(values, every)[train], minlength=len(every) + 1)[:-1]
        common = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
        return {"name": name, "categories": [every[place] for place in sorted(common) if counts[place]]}
    present = values[train][~np.isnan(values[train])]
    mean, scale = (float(present.mean()), float(present.std()) or 1.0) if len(present) else (0.0, 1.0)
    return {"name": name, "mean": mean, "scale": scale, "flags_missing": len(present) < len(train)}


def _read(file: TableFile, column: Record) -> Any:
    name = file.find(column["name"])
    return file.text(name) if "categories" in column else file.numbers(name, required=True)


def _width(column: Record) -> int:
    return len(column["categories"]) + 1 if "categories" in column else 1 + column["flags_missing"]


def _encode(columns: list[Record], read: list[Any], rows: np.ndarray) -> np.ndarray:
    starts = np.cumsum([0, *map(_width, columns)])
    x = np.zeros((len(rows), starts[-1]), "float32")
    for column, values, start in zip(columns, read, starts, strict=False):
        if "categories" in column:
            x[np.arange(len(rows)), start + _codes(values, column["categories"])[rows]] = 1
            continue
        missing = np.isnan(values[rows])
        x[:, start] = np.where(missing, 0, (values[rows] - column["mean"]) / column["scale"])
        if column["flags_missing"]:
            x[:, start + 1] = missing
    return x


def read_inputs(path: Path, description: Description) -> tuple[Inputs, dict[str, list]]:
    saved = description.encoding
    file = TableFile(path, saved["encoding"], saved["decimal"])
    return _encode(saved["columns"], [_read(file, column) for column in saved["columns"]], np.arange(file.rows)), {}


def serving_inputs(description: Description) -> tuple[Nest, Callable]:
    """A vector per column: float64 with NaN for a missing number, or strings."""
    columns = description.encoding["columns"]

    def encode(column: Record, values: tf.Tensor) -> tf.Tensor:
        if "categories" in column:
            tidy = tf.strings.regex_replace(tf.strings.lower(tf.strings.strip(values), "utf-8"), r"\s+", " ")
            tidy = tf.strings.regex_replace(tidy, r"^(-?\d+)[.,]00?$", r"\1")
            matches = tf.equal(tidy[:, None], tf.constant(column["categories"], tf.string))
            return tf.cast(tf.concat([matches, ~tf.reduce_any(matches, 1, keepdims=True)], 1), tf.float32)
        missing = tf.math.is_nan(values)
        scaled = tf.where(missing, tf.zeros_like(values), (values - column["mean"]) / column["scale"])
        return tf.stack([tf.cast(scaled, tf.float32), tf.cast(missing, tf.float32)][: _width(column)], 1)

    def preprocess(given: dict[str, tf.Tensor]) -> tf.Tensor:
        return tf.concat([encode(column, given[column["name"]]) for column in columns], 1)

    signature = {
        one["name"]: tf.TensorSpec([None], tf.string if "categories" in one else tf.float64) for one in columns
    }
    return signature, preprocess
