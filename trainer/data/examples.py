"""What a data source returns, and what follows from its labels."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.aliases import Record
from trainer.errors import BadInput

type Inputs = np.ndarray | tf.data.Dataset  # to predict on
# Integer targets with more distinct values than this are taken for amounts, unless `data.task` says otherwise.
MAX_CLASSES = 1000


@dataclass
class Description:
    """What a model needs to know of the data. It is saved as `data.json`."""

    input_shape: list[int | None]
    outputs: int  # classes, or numbers to predict
    task: str  # classification, regression, or next_token: a class for each position
    one_hot: bool = False
    vocabulary: int | None = None  # set if the inputs are token ids
    padded: bool = False  # token 0 is padding
    mean: Any = None  # with `variance`, what built-in models standardise their inputs by
    variance: Any = None
    class_names: list[str] | None = None
    source: str = "arrays"  # the module that reads raw files of this kind
    encoding: Record = field(default_factory=dict)  # that module's own record of how
    # Of the training targets. Runs of earlier releases lack them, and go on without what depends on them.
    target_mean: list[float] | None = None  # for classes, their shares
    target_scale: list[float] | None = None
    class_weights: list[float] | None = None

    @staticmethod
    def read(path: Path) -> Description | None:
        try:
            return Description(**json.loads(path.read_text(encoding="utf-8"))) if path.exists() else None
        except OSError, ValueError, TypeError:
            raise BadInput(f"{path} is damaged. Restore it from a copy.") from None

    def describe_targets(self, y: np.ndarray, balance_classes: bool = False) -> None:
        if self.task != "regression":
            counts = np.maximum(np.bincount(y, minlength=self.outputs), 1)
            self.target_mean = (counts / counts.sum()).tolist()
            self.class_weights = (counts.mean() / counts).tolist() if balance_classes else None
            return
        if balance_classes:
            raise BadInput("data.balance_classes needs classes, and the target is read as amounts. Set data.task.")
        mean, scale = y.mean(0, dtype="float64"), y.std(0, dtype="float64")
        self.target_mean, self.target_scale = mean.tolist(), np.where(scale > 0, scale, 1.0).tolist()

    @property
    def has_table_defaults(self) -> bool:
        return self.source == "tables" and self.target_mean is not None


@dataclass
class Examples:
    """A source's splits, before they are cut into batches."""

    train: Any  # a tuple of arrays, a `tf.data.Dataset` of batches, or something with `batched(batch_size, shuffle)`
    validation: Any
    description: Description | None  # None if it is for the user's own model to know
    user_sharded: bool = False  # each worker's data function gave it other examples
    # For a preset, the splits are raw until this has been given the model, which brings the preprocessing.
    preprocess: Callable[[Any], Examples] | None = None
    inferred: dict[str, str] = field(default_factory=dict)  # lines for the header, by their label


def split(count: int, fraction: float, seed: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers to train and to validate on."""
    order = np.random.default_rng(seed or 0).permutation(count)
    held_out = math.ceil(count * fraction)
    if held_out >= count:
        raise BadInput(f"{count} examples are too few to hold some out. Add more, or set data.validation_fraction=0.")
    return np.sort(order[held_out:]), np.sort(order[:held_out])


def is_one_hot(labels: np.ndarray) -> bool:
    return labels.ndim == 2 and bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def task_of(labels: np.ndarray, task: str | None) -> str:
    if labels.dtype.kind not in "biuf":
        return "classification"
    whole = labels.dtype.kind != "f" or bool(np.all(labels == np.round(labels)))
    if task == "classification" and not whole:
        raise BadInput("The labels are not whole numbers, so they are no classes. Set data.task=regression.")
    if task or not whole:
        return task or "regression"
    distinct = len(np.unique(labels))
    few = distinct <= (20 if labels.dtype.kind == "f" else MAX_CLASSES)
    return "classification" if few else "regression"


def require_finite(array: np.ndarray, name: str) -> None:
    # The extremes show any NaN or infinity without a second array of this size.
    if array.dtype.kind == "f" and array.size and not (np.isfinite(array.min()) and np.isfinite(array.max())):
        row = int(np.argwhere(~np.isfinite(array))[0][0])
        raise BadInput(f"{name} has NaN or infinite values, first in row {row}. Fill them in, or drop those rows.")
