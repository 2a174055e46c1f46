"""How a column becomes inputs of a model: in NumPy for files, and in TensorFlow for an exported model.

A column's record holds what was learnt from the training rows. Its kind shows in its keys.
"""

import unicodedata
from collections.abc import Callable
from types import ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.aliases import Record
from trainer.data.table_columns import Table, Text
from trainer.errors import BadInput

# The rarer values of a column share one input with those that training never saw.
MAX_CATEGORIES = 64
# Each word is an input, so a long table has fewer.
MAX_WORDS, MAX_WORD_CELLS = 4000, 2**28
ROWS_AT_ONCE = 4096  # their inputs stay in the CPU's cache while each column's are written
DAY = 86400
WEEK, YEAR = 7 * DAY, 365.2425 * DAY


def kind_of(column: Record) -> str:
    return next((kind for kind in ("categories", "words", "dates") if kind in column), "numbers")


def category(value: str, match_case: bool = False) -> str:
    """Spreadsheets and people vary the letter case and spacing, and write the code 3 as 3.0."""
    whole, _, zeros = value.replace(",", ".").partition(".")
    if whole.lstrip("-").isdigit() and zeros in ("0", "00"):
        return whole
    return " ".join((value if match_case else value.lower()).split())


def matches_case(table: Table, name: str, text: Text) -> bool:
    """`Oslo` and `OSLO` are one value. Codes such as `a` and `A` may be two, so the user must say."""
    exact, folded = ({category(value, match) for value in text.values} for match in (True, False))
    if len(exact) > len(folded) and table.reading.match_case is None and all(len(code) <= 2 for code in exact):
        twins = next(both for one in sorted(folded) if len(both := sorted(v for v in exact if v.lower() == one)) > 1)
        raise BadInput(
            f"{table.path}: column {name} has both {twins[0]} and {twins[1]}. Set data.match_case=true if they "
            "differ, or data.match_case=false if they mean the same."
        )
    return len(exact) > len(folded) and bool(table.reading.match_case)


def places(text: Text, categories: list[str], match_case: bool) -> np.ndarray:
    """Each row's place among `categories`; one past them if it is missing or another."""
    known = {one: place for place, one in enumerate(categories)}
    return text.by_row((known.get(category(value, match_case), len(known)) for value in text.values), len(known))


def learn(table: Table, name: str, train: np.ndarray, categorical: bool) -> tuple[Record, np.ndarray | Text]:
    """A column's record, from the training rows alone, and its values."""
    if not categorical and (numbers := table.numbers(name)) is not None:
        return {"name": name} | _statistics(numbers[train]), numbers
    if not categorical and (dates := table.dates(name)):
        seconds = np.unique(dates[0][train][~np.isnan(dates[0][train])])
        # A cycle counts if training spans it, and has several places in it.
        cycles = [one for one in (DAY, WEEK, YEAR) if len(set(seconds % one)) > 1 and np.ptp(seconds) >= one * 0.9]
        return {"name": name, "dates": dates[1], "cycles": cycles} | _statistics(dates[0][train]), dates[0]
    text = table.text(name)
    is_varied = len(text.values) > min(MAX_CATEGORIES, table.rows / 2)
    if not categorical and is_varied and np.mean([len(value.split()) for value in text.values[:1000]]) >= 1.5:
        layer = _text_layer(max_tokens=int(np.clip(MAX_WORD_CELLS // table.rows, MAX_CATEGORIES, MAX_WORDS)))
        layer.adapt(tf.data.Dataset.from_tensors(text.strings()[train]))
        if words := list(map(str, layer.get_vocabulary(include_special_tokens=False))):
            return {"name": name, "words": words}, text
    match_case = matches_case(table, name, text)
    every = sorted({category(value, match_case) for value in text.values})
    counts = np.bincount(places(text, every, match_case)[train], minlength=len(every) + 1)[:-1]
    common = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
    categories = [every[place] for place in sorted(common) if counts[place]]
    return {"name": name, "categories": categories, "match_case": match_case}, text


def _statistics(values: np.ndarray) -> Record:
    present = values[~np.isnan(values)]
    mean, scale = (float(present.mean()), float(present.std()) or 1.0) if len(present) else (0.0, 1.0)
    return {"mean": mean, "scale": scale, "flags_missing": len(present) < len(values)}


def _text_layer(**options: Any) -> keras.layers.TextVectorization:
    def standardise(text: tf.Tensor) -> tf.Tensor:
        """Keras's own knows ASCII alone."""
        return tf.strings.regex_replace(tf.strings.lower(text, "utf-8"), r"[\pP\pZ]", " ")

    return keras.layers.TextVectorization(standardize=standardise, output_mode="multi_hot", **options)


def read(table: Table, column: Record) -> Any:
    name = table.find(column["name"])
    if "dates" in column and (dates := table.dates(name, column["dates"])):
        return dates[0]
    return table.numbers(name, required=True) if "mean" in column else table.text(name)


def encode(columns: list[Record], values: list[Any], rows: np.ndarray) -> np.ndarray:
    encoders = [_encoder(column, own) for column, own in zip(columns, values, strict=True)]
    inputs = _aligned_matrix(len(rows), sum(encoder(rows[:0]).shape[1] for encoder in encoders))
    for start in range(0, len(rows), ROWS_AT_ONCE):
        block = slice(start, start + ROWS_AT_ONCE)
        np.concatenate([encoder(rows[block]) for encoder in encoders], 1, out=inputs[block])
    return inputs


def _aligned_matrix(rows: int, width: int) -> np.ndarray:
    """TensorFlow copies an array unless it starts at a multiple of 64 bytes."""
    memory = np.empty(rows * width + 16, "float32")
    return memory[-memory.ctypes.data % 64 // 4 :][: rows * width].reshape(rows, width)


def _encoder(column: Record, values: Any) -> Callable[[np.ndarray], np.ndarray]:
    """From row numbers to this column's inputs."""
    if "mean" in column:
        return lambda rows: _from_numbers(column, values[rows], np)
    if "words" in column:
        texts, layer = values.strings(), _text_layer(vocabulary=column["words"])
        return lambda rows: layer(tf.constant(texts[rows], tf.string)[:, None]).numpy().astype(bool)
    found = places(values, column["categories"], column.get("match_case", False))
    one_hot = np.eye(len(column["categories"]) + 1, dtype="float32")
    return lambda rows: one_hot.take(found[rows], 0)


def _from_numbers(column: Record, values: Any, xp: ModuleType) -> Any:
    """`xp` is NumPy, or TensorFlow's imitation of it."""
    cycles = column.get("cycles", ())
    angles = [values * (2 * np.pi / cycle) for cycle in cycles if cycle != WEEK]
    parts = [(values - column["mean"]) / column["scale"], *map(xp.sin, angles), *map(xp.cos, angles)]
    missing, zeros = xp.isnan(values), xp.zeros_like(values)
    # A weekday is little like its neighbours, so each has an input.
    parts += [xp.where(xp.floor(values / DAY) % 7 == day, zeros + 1, zeros) for day in range(7 * (WEEK in cycles))]
    flags = [xp.where(missing, zeros + 1, zeros)] * column["flags_missing"]
    return xp.asarray(xp.stack([xp.where(missing, zeros, part) for part in parts] + flags, 1), "float32")


class Encoder(tf.Module):
    """`encode` for a dict of vectors: strings, or float64 with NaN for a missing value."""

    def __init__(self, columns: list[Record]) -> None:
        super().__init__()
        self._columns = lambda: columns  # a module would wrap and track every list in them
        self.layers = [_text_layer(vocabulary=one["words"]) for one in columns if "words" in one]

    def __call__(self, given: dict[str, tf.Tensor]) -> tf.Tensor:
        layers, parts = iter(self.layers), []
        for column in self._columns():
            values = given[column["name"]]
            if "mean" in column:
                parts.append(_from_numbers(column, values, tf.experimental.numpy))
                continue
            values = values if column.get("match_case") else tf.strings.lower(values, "utf-8")
            values = _composed(values, "".join(column.get("words") or column["categories"]))
            parts.append(next(layers)(values[:, None]) if "words" in column else _one_hot(values, column["categories"]))
        return tf.concat([tf.cast(part, tf.float32) for part in parts], 1)


def _composed(values: tf.Tensor, known: str) -> tf.Tensor:
    """TensorFlow has no Unicode normalisation. Only the letters that training saw can matter, so those are joined."""
    apart = {
        letter: parts for letter in sorted(set(known)) if (parts := unicodedata.normalize("NFD", letter)) != letter
    }
    for letter in sorted(apart, key=lambda one: -len(apart[one])):
        values = tf.strings.regex_replace(values, "".join(f"\\x{{{ord(part):x}}}" for part in apart[letter]), letter)
    return values


def _one_hot(values: tf.Tensor, categories: list[str]) -> tf.Tensor:
    tidy = tf.strings.strip(tf.strings.regex_replace(values, r"[\s\pZ]+", " "))
    matches = tf.equal(
        tf.strings.regex_replace(tidy, r"^(-?\d+)[.,]00?$", r"\1")[:, None], tf.constant(categories, tf.string)
    )
    return tf.concat([matches, ~tf.reduce_any(matches, 1, keepdims=True)], 1)
