"""A table as examples: its target, its splits, and reading other files as it was read."""

import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.aliases import Nest, Record
from trainer.data import paths
from trainer.data import table_features as features
from trainer.data.examples import Description, Examples, Inputs, split
from trainer.data.table_columns import Table, Text
from trainer.data.table_files import MAX_NUMBERED_CLASSES
from trainer.data.table_reading import Reading
from trainer.errors import BadInput


def table(
    path: str,
    target: object,
    ignore: list[object],
    categorical: list[object],
    task: str | None,
    validation_fraction: float,
    seed: int | None,
    drop_unlabelled: bool = False,
    balance_classes: bool = False,
    trained_on: Description | None = None,
    **reading: Any,
) -> Examples:
    """`trained_on` gives the statistics and categories of an earlier run, for scoring its model or going on."""
    file = opened(paths.existing(path), reading, trained_on)
    y, labelled, description = read_target(file, target, categorical, task, trained_on, drop_unlabelled)
    target = description.encoding["target"]
    train, validation = (labelled[part] for part in split(len(labelled), validation_fraction, seed))
    if trained_on:
        description, columns = trained_on, trained_on.encoding["columns"]
        values = [features.read(file, column) for column in columns]
    else:
        left_out, named = {target, *map(file.find, ignore)}, set(map(file.find, categorical))
        learnt = [features.learn(file, name, train, name in named) for name in file.names if name not in left_out]
        if not learnt:
            raise BadInput(f"{path} has no column but {target} to learn from. Check its separator.")
        columns, values = map(list, zip(*learnt, strict=True))
        description.source = "tables"
        description.encoding |= {"marks": file.marks, "columns": columns}
        description.describe_targets(y[train], balance_classes)
    targets = [y, np.array(description.class_weights, "float32")[y]] if description.class_weights else [y]
    x = features.encode(columns, values, np.concatenate([train, validation]))
    first = (x[: len(train)], *(one[train] for one in targets))
    second = (x[len(train) :], *(one[validation] for one in targets)) if len(validation) else None
    description.input_shape = [x.shape[1]]
    examples = Examples(first, second, description, inferred={"columns": _kinds(columns)})
    if dropped := file.rows - len(labelled):
        examples.inferred["dropped"] = f"{dropped:,} rows without {target}"
    return examples


def opened(path: Path, reading: Record, trained_on: Description | None, keep_empty_rows: bool = False) -> Table:
    """As training read its file, except where `reading` says otherwise."""
    keys = [one.name for one in fields(Reading)]
    if unknown := reading.keys() - keys:
        raise BadInput(f"data.{min(unknown)} is not a key of data=csv. Leave it out.")
    saved = {key: value for key, value in (trained_on.encoding if trained_on else {}).items() if key in keys}
    settled = Reading(**saved | {key: value for key, value in reading.items() if value is not None})
    settled.header = settled.header is not False if trained_on else settled.header
    file = Table(path, settled, keep_empty_rows)
    if trained_on and settled.header is False and (names := trained_on.encoding.get("names")):
        # Columns without names go by their place, and new rows may lack the target's.
        names = [one for one in names if len(file.names) >= len(names) or one != trained_on.encoding["target"]]
        if len(names) != len(file.names):
            raise BadInput(f"{path} has {len(file.names)} columns and no header, and training's file had {len(names)}.")
        file.name(names)
    return file


def read_target(
    file: Table, target: object, categorical: list, task: str | None, known: Description | None, drop_unlabelled: bool
) -> tuple[np.ndarray, np.ndarray, Description]:
    """Every row's target, the rows that have one, and what they are."""
    name = file.find(target)
    encoding = asdict(file.reading) | {"target": name, "names": file.names}
    task = known.task if known else "classification" if name in set(map(file.find, categorical)) else task
    numbers = None if task == "classification" else file.numbers(name, required=task == "regression")
    if numbers is not None:
        distinct = np.unique(numbers[~np.isnan(numbers)])
        if task == "regression" or len(distinct) > MAX_NUMBERED_CLASSES or (distinct != np.round(distinct)).any():
            rows = _labelled(file, name, np.isnan(numbers), drop_unlabelled)
            return numbers.astype("float32")[:, None], rows, Description([], 1, "regression", encoding=encoding)
    text = file.text(name)
    rows = _labelled(file, name, text.codes < 0, drop_unlabelled)
    text = _spelled_alike(text, known.class_names or [] if known else [])
    match_case = known.encoding.get("target_case", False) if known else features.matches_case(file, name, text)
    spelled = {features.category(value, match_case): value for value in sorted(text.values, reverse=True)}
    names = known.class_names or [] if known else [spelled[one] for one in sorted(spelled, key=_numerically)]
    if len(names) < 2:
        raise BadInput(f"{file.path}: column {name} has only the value {names[0]}, so there is nothing to learn.")
    labels = features.places(text, [features.category(one, match_case) for one in names], match_case)
    if len(unknown := rows[labels[rows] == len(names)]):
        value = text.strings()[unknown[0]]
        raise BadInput(f"{file.path}: the model was not trained on the class {value}. Drop those rows.")
    encoding["target_case"] = match_case
    description = Description([], len(names), "classification", class_names=names, encoding=encoding)
    return (labels % len(names)).astype("int32"), rows, description


def _spelled_alike(text: Text, known: list[str]) -> Text:
    """A full stop after a label, or full-width letters, make no new class."""

    def plain(value: str) -> str:
        return unicodedata.normalize("NFKC", value).removesuffix(".")

    spelled = {plain(value): value for value in (*sorted(text.values, reverse=True), *known)}
    return Text(text.codes, [value if value in known else spelled[plain(value)] for value in text.values])


def _labelled(file: Table, name: str, missing: np.ndarray, drop: bool) -> np.ndarray:
    if missing.all() or (missing.any() and not drop):
        cell = file.cells(name)[missing.argmax()].strip()
        meant = f" {cell!r} counts as missing; 'data.missing=[]' makes it a value." if cell else ""
        raise BadInput(
            f"{file.path}: data row {missing.argmax() + 1} has no {name}. "
            f"Fill it in{'' if missing.all() else ', or set data.drop_unlabelled=true'}.{meant}"
        )
    return np.flatnonzero(~missing)


def _numerically(category: str) -> tuple[float, str]:
    return (int(category) if category.removeprefix("-").isdecimal() else np.inf, category)


def _kinds(columns: list[Record]) -> str:
    """Such as `3 of numbers (age, height, weight)`."""
    kinds = list(map(features.kind_of, columns))

    def some(kind: str, count: int) -> str:
        names = [column["name"] for column, own in zip(columns, kinds, strict=True) if own == kind]
        return f"{count:,} of {kind} ({', '.join(names[:4])}{', ...' * (count > 4)})"

    return ", ".join(some(*pair) for pair in Counter(kinds).most_common())


def unused_columns(file: Table, used: list[str], description: Description) -> dict[str, list]:
    """Such as an id, which `predict` writes beside each prediction."""
    taken = {file.find(name) for name in (*used, description.encoding.get("target")) if name and file.has(name)}
    return {name: file.cells(name) for name in file.names if name not in taken}


def read_inputs(path: Path, description: Description) -> tuple[Inputs, dict[str, list]]:
    file, columns = opened(path, {}, description, keep_empty_rows=True), description.encoding["columns"]
    x = features.encode(columns, [features.read(file, column) for column in columns], np.arange(file.rows))
    return x, unused_columns(file, [column["name"] for column in columns], description)


def serving_inputs(description: Description) -> tuple[Nest, Callable]:
    columns = description.encoding["columns"]
    signature = {one["name"]: tf.TensorSpec([None], tf.float64 if "mean" in one else tf.string) for one in columns}
    return signature, features.Encoder(columns)
