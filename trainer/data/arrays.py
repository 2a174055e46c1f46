"""Sources that are arrays in memory."""

import gzip
import math
import re
import zipfile
import zlib
from pathlib import Path

import keras
import numpy as np

from trainer.aliases import UserData
from trainer.data import paths, sequences
from trainer.data.examples import Description, Examples, Inputs, is_one_hot, require_finite, split, task_of
from trainer.data.splits import VALIDATION
from trainer.errors import BadInput, suggest

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
GZIP_START = b"\x1f\x8b"
# What macOS and Windows leave beside a file, under nearly its name.
SIDE_FILE = re.compile(r"\..*|.*zone\.identifier", re.IGNORECASE)
VALIDATION_SUFFIXES = [f"_{name}" for name in VALIDATION]
STATISTICS_VALUES = 20_000_000  # enough to standardise by, and quick for any size of data


def digits(validation_fraction: float, seed: int | None) -> Examples:
    """The 8x8 digits that scikit-learn bundles, from the UCI repository (E. Alpaydin and C. Kaynak)."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    return from_arrays((bunch.images.astype("float32"), bunch.target), None, validation_fraction, seed)


def keras_dataset(name: str, seed: int | None) -> Examples:
    known = [one for one in dir(keras.datasets) if not one.startswith("_")]
    if name not in known:
        raise BadInput(f"data.name={name} is not in keras.datasets. {suggest(str(name), known)}")
    try:
        train, test = getattr(keras.datasets, name).load_data()
    except Exception as error:
        # Keras raises a bare Exception for a failed download.
        if "URL fetch failure" not in str(error):
            raise
        raise BadInput(f"Cannot download {name}. Check the network, or use data=idx or data=npz on files.") from error
    return from_arrays(train, test, 0, seed)


def idx(path: str, validation_fraction: float, seed: int | None) -> Examples:
    folder = paths.existing(path, folder=True)
    every = [file for file in sorted(folder.iterdir()) if file.is_file() and not SIDE_FILE.fullmatch(file.name)]

    def pair(*prefixes: str) -> tuple[np.ndarray, np.ndarray] | None:
        files = [file for file in every if any(prefix in file.name.lower() for prefix in prefixes)]
        x, y = ([file for file in files if part in file.name.lower()] for part in ("images", "labels"))
        if bool(x) != bool(y):
            raise BadInput(f"{folder} has {(x or y)[0].name}, but no file of {'labels' if x else 'images'} for it.")
        for found in (x, y):
            # MNIST's train-images-idx3-ubyte.gz unpacks to train-images.idx3-ubyte.
            if len({file.name.lower().removesuffix(".gz").replace(".", "-") for file in found}) > 1:
                raise BadInput(f"{folder} has both {found[0].name} and {found[-1].name}. Keep one data set in it.")
        return (read_idx(x[0]), read_idx(y[0])) if x else None

    train = pair("train")
    if train is None:
        raise BadInput(f"{folder} has no IDX files. It needs train-images-idx3-ubyte and train-labels-idx1-ubyte.")
    return from_arrays(train, pair("t10k", "test"), validation_fraction, seed)


def read_idx(path: Path) -> np.ndarray:
    try:
        raw = path.read_bytes()
        # Not by its name, which a browser keeps when it unpacks a download.
        raw = gzip.decompress(raw) if raw.startswith(GZIP_START) else raw
        dtype, rank = np.dtype(IDX_TYPES[raw[2]]), raw[3]
        array = np.frombuffer(raw, dtype, offset=4 + 4 * rank).reshape(np.frombuffer(raw, ">u4", rank, 4))
    except LookupError, ValueError, OSError, EOFError, zlib.error:
        raise BadInput(f"{path} is not a whole IDX file. Download or copy it again.") from None
    return array.astype(dtype.newbyteorder("="), copy=False)


def npz(
    path: str, validation_fraction: float, task: str | None, seed: int | None, trained_on: Description | None = None
) -> Examples:
    arrays = read_npz(paths.existing(path))

    def pair(*suffixes: str) -> tuple[np.ndarray, np.ndarray] | None:
        found = [suffix for suffix in suffixes if f"x{suffix}" in arrays and f"y{suffix}" in arrays]
        return (arrays[f"x{found[0]}"], arrays[f"y{found[0]}"]) if found else None

    train = pair("_train", "")
    if train is None:
        raise BadInput(f"{path} holds {', '.join(arrays) or 'nothing'}. It needs x and y, or x_train and y_train.")
    # Runs of earlier releases knew no other name than _val, and keep their split.
    any_name = not trained_on or trained_on.encoding.get("any_validation_name", False)
    for suffix in VALIDATION_SUFFIXES * any_name:  # x_test may well come without labels
        if (f"x{suffix}" in arrays) != (f"y{suffix}" in arrays):
            raise BadInput(f"{path} holds only one of x{suffix} and y{suffix}. Save both, or neither.")
    held_out = pair(*(VALIDATION_SUFFIXES if any_name else ["_val"]), "_test")
    examples = from_arrays(train, held_out, validation_fraction, seed, task, trained_on)
    assert examples.description
    examples.description.encoding = {"any_validation_name": any_name}
    return examples


def read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"x": loaded}
        with loaded:
            arrays = {name: loaded[name] for name in loaded}
    except ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error:
        raise BadInput(
            f"{path} is not a whole NumPy file of plain arrays. Save numbers with numpy.savez, and labels from pandas "
            "as numpy.array(labels, str); pickled objects are not read."
        ) from None
    lowered = {name.lower(): array for name, array in arrays.items()}
    if len(lowered) < len(arrays):
        raise BadInput(f"{path} holds {', '.join(arrays)}, of which two differ only in case. Rename or drop one.")
    return lowered


def from_arrays(
    train: UserData,
    test: UserData,
    fraction: float,
    seed: int | None,
    task: str | None = None,
    trained_on: Description | None = None,
) -> Examples:
    parts = {name: _checked(part, name) for name, part in (("training", train), ("test", test)) if part is not None}
    if "test" in parts and parts["test"][0].shape[1:] != parts["training"][0].shape[1:]:
        shapes = [part[0].shape[1:] for part in parts.values()]
        raise BadInput(f"Training examples are shaped {shapes[0]}, and test examples {shapes[1]}. Make them alike.")
    description, labels = _describe_labels([part[1] for part in parts.values()], task, trained_on)
    splits = [(part[0], y, *part[2:]) for part, y in zip(parts.values(), labels, strict=True)]
    if test is None and fraction:
        splits = [tuple(array[rows] for array in splits[0]) for rows in split(len(labels[0]), fraction, seed)]
    x = splits[0][0]
    if description.task == "regression":
        description.describe_targets(splits[0][1])
    if x.dtype == object:
        return sequences.bucketed(splits, description, seed)
    description.input_shape = list(x.shape[1:])
    if x.ndim == 2 and x.dtype.kind in "iu" and x.dtype.itemsize > 1 and x.min() >= 0:
        description.vocabulary = max(int(part[0].max()) for part in splits) + 1
    sample = x[:: math.ceil(x.size / STATISTICS_VALUES)]
    # Columns of a table each have their own scale; pixels and time steps share one, by channel if they have channels.
    axes = (0,) if x.ndim == 2 and x.dtype != np.uint8 else (0, 1, 2) if x.ndim == 4 else None
    variance = sample.var(axes, dtype="float64")
    description.mean = sample.mean(axes, dtype="float64").tolist()
    description.variance = np.where(variance > 0, variance, 1.0).tolist()
    return Examples(splits[0], splits[1] if len(splits) > 1 else None, description)


def as_inputs(x: UserData, name: str) -> np.ndarray:
    if sequences.is_ragged(x):
        return sequences.as_object_array(x)
    x = np.asarray(x)
    if x.dtype.kind not in "biuf":
        raise BadInput(f"{name} holds {x.dtype} values, not numbers. Encode them, or use data=csv.")
    if not x.ndim or not len(x):
        raise BadInput(f"{name} has no rows.")
    if not x.size:
        raise BadInput(f"{name} is shaped {x.shape}, so its rows are empty. Check how it was made.")
    # TensorFlow takes only this machine's byte order.
    x = x.astype("float32" if x.dtype.kind in "bf" else x.dtype.newbyteorder("="), copy=False)
    require_finite(x, name)
    return x[:, None] if x.ndim == 1 else x


def _checked(part: UserData, name: str) -> tuple[np.ndarray, ...]:
    x, *rest = as_inputs(part[0], f"The {name} x"), *map(np.asarray, part[1:])
    for array in rest:
        if array.shape[:1] != x.shape[:1]:
            rows = len(array) if array.ndim else 0
            raise BadInput(f"The {name} x has {len(x)} rows, and y has {rows}. They must be of the same length.")
        require_finite(array, f"The {name} y")
    return (x, *rest)


def _decoded(labels: np.ndarray) -> np.ndarray:
    try:
        return np.strings.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels
    except UnicodeError:
        raise BadInput("The labels are bytes that are not UTF-8 text. Save them as strings.") from None


def _describe_labels(
    parts: list[np.ndarray], task: str | None, trained_on: Description | None
) -> tuple[Description, list[np.ndarray]]:
    task = trained_on.task.replace("next_token", "classification") if trained_on else task
    parts = [_decoded(y[:, 0] if y.shape[1:] == (1,) else y) for y in parts]
    forms = [f"{'numbers' if y.dtype.kind in 'biuf' else 'names'} shaped {y.shape[1:]}" for y in parts]
    if forms[0] != forms[-1]:
        raise BadInput(f"Training labels are {forms[0]}, and test labels {forms[-1]}. Make them alike.")
    every = np.concatenate(parts)
    if task != "regression" and is_one_hot(every):
        return Description([], every.shape[1], "classification", one_hot=True), [y.astype("float32") for y in parts]
    if every.ndim > 1 and every.dtype.kind == "f" and task is None:
        task = "regression"
    if task_of(every, task) == "regression":
        parts = [y.astype("float32").reshape(len(y), -1) for y in parts]
        return Description([], parts[0].shape[1], "regression"), parts
    task = "next_token" if every.ndim == 2 else "classification"
    if every.dtype.kind not in "biuf":
        parts = [y.astype(str) for y in parts]
        seen = np.unique(np.concatenate(parts))
        names = np.array(trained_on.class_names or []) if trained_on else seen
        if len(unknown := np.setdiff1d(seen, names)):
            raise BadInput(f"The model was not trained on the class {unknown[0]}. Drop those rows.")
        description = Description([], len(names), task, class_names=names.tolist())
        return description, [np.searchsorted(names, y) for y in parts]
    if every.min() < 0:
        raise BadInput(f"The label {every.min()} is out of range: classes count from 0. Or set data.task=regression.")
    return Description([], max(int(every.max()) + 1, 2), task), [y.astype("int32") for y in parts]


def read_inputs(path: Path, description: Description | None) -> tuple[Inputs, dict[str, list]]:
    """Inputs to predict on, and columns that tell the rows apart."""
    if path.suffix.lower() in (".npz", ".npy"):
        arrays = read_npz(path)
        name = next((name for name in ("x", "x_test", "x_val", "x_train") if name in arrays), None)
        if name is None:
            raise BadInput(f"{path} holds {', '.join(arrays)}. It needs an array named x.")
        x = as_inputs(arrays[name], str(path))
    elif path.suffix.lower() in (".csv", ".tsv", ".txt", ".parquet"):
        raise BadInput(f"The model was trained on arrays, and {path} holds none. Save its rows with numpy.save.")
    else:
        x = as_inputs(read_idx(path), str(path))
    wanted = description.input_shape if description else x.shape[1:]
    if len(wanted) != x.ndim - 1 or any(size not in (None, got) for size, got in zip(wanted, x.shape[1:], strict=True)):
        raise BadInput(f"{path} has examples shaped {x.shape[1:]}, and the model was trained on {tuple(wanted)}.")
    return x, {}
