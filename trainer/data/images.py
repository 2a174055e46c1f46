"""A folder of images per class, perhaps within train/ and val/, kept in memory or read as needed."""

import math
import os
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from trainer.aliases import Nest
from trainer.data import paths
from trainer.data.batches import Stream, gatherer, own_rows, without_autotuning
from trainer.data.examples import Description, Examples, Inputs, split
from trainer.data.splits import HELD_OUT, TRAIN, named
from trainer.devices import HOST, Devices
from trainer.errors import BadInput

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp")
LARGEST_SHIFT = 0.125  # of the image's size
KEPT_BYTES = 2**29  # of resized images, which are then decoded only once
PARALLEL = tf.data.AUTOTUNE
type Converter = Callable[[tf.Tensor], tf.Tensor] | None  # a preset's own way to resize and scale an image
type ByClass = dict[str, list[str]]  # the files of each class that has some


def image_folder(
    path: str,
    size: int | list[int],
    channels: int,
    augment: bool,
    validation_fraction: float,
    seed: int | None,
    trained_on: Description | None = None,
    devices: Devices = HOST,
    splits: bool = True,
    keeps: bool = True,
) -> Examples:
    folder = paths.existing(path, folder=True)
    if channels not in (1, 3):
        raise BadInput(f"data.channels={channels} must be 1 or 3.")
    parts = _splits_of(folder, trained_on) if splits else {folder: _by_class(folder)}
    (source, first), *held_out = parts.items()
    classes = (trained_on.class_names or []) if trained_on else list(first)
    if len(classes) < 2 or not first:
        raise BadInput(f"{source} needs two or more folders of images, one per class. It has {len(first)}.")
    for part, by_class in parts.items():
        if unknown := min(by_class.keys() - set(classes), default=None):
            problem = "The model was not trained on" if trained_on else f"{source} has no images of"
            raise BadInput(f"{problem} the class {unknown}. Remove the folder {part / unknown}.")
    listed = [(label, by_class.get(name, [])) for by_class in parts.values() for label, name in enumerate(classes)]
    files = np.array([file for _, found in listed for file in found])
    labels = np.array([label for label, found in listed for _ in found], "int32")
    shape = [*(size if isinstance(size, list) else [size, size]), channels]
    if not devices.agree(zlib.crc32(ascii([file.removeprefix(str(folder)) for file in files]).encode())):
        raise BadInput(f"The workers see different images in {folder}. Give each of them the whole folder.")
    fits = keeps and devices.workers == 1 and 4 * len(files) * math.prod(shape) <= KEPT_BYTES
    pixels_at = gatherer(_all_decoded(files, shape)) if fits else None
    if not fits:
        _check_readable(files, devices)
    description = Description([*shape], len(classes), "classification", class_names=classes, source="images")
    description.encoding = {"splits": [part.name for part in parts if part != folder]}
    description.mean, description.variance = 127.5, 64.0**2
    if held_out:
        train, validation = np.split(np.arange(len(files)), [sum(map(len, first.values()))])
    else:
        # A split that was held out already is scored whole.
        is_held_out = source != folder and named([source.name], HELD_OUT)
        train, validation = split(len(files), 0 if is_held_out else validation_fraction, seed)
    first_part = ImageFiles(files[train], labels[train], shape, seed, augment and not trained_on, devices)
    second_part = ImageFiles(files[validation], labels[validation], shape, seed, False, devices)
    if pixels_at:
        first_part.kept, second_part.kept = (pixels_at, train), (pixels_at, validation)
    return Examples(first_part, second_part if len(validation) else None, description)


def _splits_of(folder: Path, trained_on: Description | None) -> dict[Path, ByClass]:
    """The folder to train on, and then any to validate on. For a trained model, only the one to score."""
    top, candidates = _by_class(folder), named((one.name for one in folder.iterdir() if one.is_dir()), TRAIN + HELD_OUT)
    nested = {name: classes for name in candidates if (classes := _by_class(folder / name))}
    names = [name for name in candidates if name in top or name in nested]
    train, held_out = named(nested, TRAIN)[:1], named(nested, HELD_OUT)[:1]
    # "train" is a vehicle too, so its name alone does not make a split.
    only_splits = names and top.keys() <= set(names)
    are_classes = trained_on and top.keys() <= set(trained_on.class_names or []) and not nested
    if are_classes or not (only_splits or (train and len(names) > 1)):
        return {folder: top}
    if trained_on and nested:
        return {folder / name: nested[name] for name in held_out or train}
    # A test set often comes without labels. Any other split needs them.
    if flat := [name for name in names if name not in nested and not (train and name.lower().startswith("test"))]:
        raise BadInput(
            f"{folder / flat[0]} is named like a split, and has no folder per class. Sort its images into such "
            "folders, or add +data.splits=false if it is a class itself."
        )
    if not train:
        raise BadInput(f"{folder} has {held_out[0]}/ and no train/. Add that, or set data.path={folder / held_out[0]}.")
    return {folder / name: nested[name] for name in train + held_out}


def _by_class(folder: Path) -> ByClass:
    classes = [one for one in sorted(folder.iterdir()) if one.is_dir() and not _hidden(one.name)]
    return {one.name: files for one in classes if (files := _images_in(one))}


def _hidden(name: str) -> bool:
    return name.startswith((".", "__"))


def _images_in(folder: Path) -> list[str]:
    """At any depth. Directory entries know their kind, which spares a system call for each file."""
    try:
        entries, files = sorted(os.scandir(folder), key=lambda entry: entry.name), []
    except OSError as error:
        raise BadInput(f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away.") from None
    for entry in entries:
        if _hidden(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False):
            files += _images_in(Path(entry))
        elif entry.name.lower().endswith(SUFFIXES) and entry.is_file():
            files.append(str(folder / entry.name))
    return files


def _pixels(contents: tf.Tensor) -> tf.Tensor:
    """Every format decodes to three channels, and not all to one."""
    return tf.ensure_shape(tf.io.decode_image(contents, channels=3, expand_animations=False), [None, None, 3])


def decode(contents: tf.Tensor, shape: list[int], convert: Converter = None) -> tf.Tensor:
    """Pixels from 0 to 255, unless `convert` scales them."""
    if convert:
        image = tf.image.rgb_to_grayscale(_pixels(contents)) if shape[2] == 1 else _pixels(contents)
        return tf.ensure_shape(tf.cast(convert(tf.cast(image, tf.float32)), tf.float32), shape)
    image = tf.image.resize(_pixels(contents), shape[:2])
    return tf.image.rgb_to_grayscale(image) if shape[2] == 1 else image


def _check_readable(files: np.ndarray, devices: Devices = HOST) -> None:
    """One pass up front, so that a corrupt image is named now and not an hour into the run."""
    own = files[devices.worker :: devices.workers]
    size = tf.function(lambda file: (file, tf.size(_pixels(tf.io.read_file(file)))), autograph=False)
    readable = _names(own).map(size, PARALLEL).ignore_errors().batch(1024)
    good = {name.decode() for names, _ in readable for name in names.numpy()}
    if bad := sorted(
        file for found in devices.all_gather([file for file in own if file not in good]) for file in found
    ):
        more = f" Nor can {len(bad) - 1} more." if len(bad) > 1 else ""
        raise BadInput(f"{bad[0]} cannot be read as an image.{more} Replace or remove it.")


def _all_decoded(files: np.ndarray, shape: list[int]) -> tf.Tensor:
    """TensorFlow joins a map and a batch, and then writes each image straight into the result."""
    load = tf.function(lambda file: decode(tf.io.read_file(file), shape), autograph=False)
    try:
        return next(iter(_names(files).map(load, PARALLEL).batch(len(files))))
    except tf.errors.OpError:
        _check_readable(files)
        raise


def _names(files: np.ndarray) -> tf.data.Dataset:
    return without_autotuning(tf.data.Dataset.from_tensor_slices(tf.constant(files, tf.string)))


class ImageFiles:
    """Files and their labels, decoded as each batch needs them unless they are kept."""

    def __init__(
        self,
        files: np.ndarray,
        labels: np.ndarray,
        shape: list[int],
        seed: int | None,
        augment: bool,
        devices: Devices,
        convert: Converter = None,
    ) -> None:
        self._devices = devices
        self._files, self._labels, self._shape, self._seed, self._augment = files, labels, shape, seed or 0, augment
        self._convert = convert
        self.kept: tuple[Callable, np.ndarray] | None = None  # gives decoded images by place, and each file's place

    def __len__(self) -> int:
        return len(self._files)

    def converted_by(self, convert: Converter, shape: list[int]) -> ImageFiles:
        return ImageFiles(self._files, self._labels, shape, self._seed, self._augment, self._devices, convert)

    def batched(self, batch_size: int, shuffle: bool) -> Stream:
        @tf.function(autograph=False)
        def load(source: tf.Tensor, label: tf.Tensor, seed: tf.Tensor) -> tuple:
            image = self.kept[0](source) if self.kept else decode(tf.io.read_file(source), self._shape, self._convert)
            return self._augmented(image, seed) if self._augment else image, label

        def open_pass(passes: int) -> tf.data.Dataset:
            # All that is random follows from the seed and the pass, so a resumed run sees the same images.
            random = np.random.default_rng([self._seed, passes])
            order = random.permutation(len(self._files)) if shuffle else np.arange(len(self._files))
            seeds = random.integers(2**31, size=(len(order), 2))
            places, size = own_rows(np.arange(len(order)), batch_size, self._devices)
            own = order[places]
            sources = self.kept[1][own] if self.kept else tf.constant(self._files[own], tf.string)
            rows = tf.data.Dataset.from_tensor_slices((sources, self._labels[own], seeds[places]))
            if self.kept and not self._augment:
                return rows.batch(size).map(load).prefetch(2)  # one gather serves a whole batch
            return rows.map(load, PARALLEL).batch(size).prefetch(2)

        return Stream.of(open_pass, sharded=self._devices.workers > 1)

    def _augmented(self, image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        margins = [[int(side * LARGEST_SHIFT)] * 2 for side in self._shape[:2]]
        padded = tf.pad(tf.image.stateless_random_flip_left_right(image, seed), [*margins, [0, 0]], "REFLECT")
        return tf.image.stateless_random_crop(padded, self._shape, seed + 1)


def _shape_of(description: Description) -> list[int]:
    return list(filter(None, description.input_shape))


def read_inputs(path: Path, description: Description, convert: Converter = None) -> tuple[Inputs, dict[str, list]]:
    files = _images_in(path) if path.is_dir() else [str(path)]
    if not files:
        raise BadInput(f"{path} holds no images. They must end in {', '.join(SUFFIXES)}.")
    _check_readable(np.array(files))
    images = ImageFiles(np.array(files), np.zeros(len(files)), _shape_of(description), 0, False, HOST, convert)
    return images.batched(64, shuffle=False).open_pass(0), {"file": files}


def serving_inputs(description: Description, convert: Converter = None) -> tuple[Nest, Callable]:
    """The exported model's signature, and the function that turns it into the model's input."""

    def preprocess(files: tf.Tensor) -> tf.Tensor:
        shape = _shape_of(description)
        return tf.map_fn(
            lambda contents: decode(contents, shape, convert), files, fn_output_signature=tf.TensorSpec(shape)
        )

    return tf.TensorSpec([None], tf.string, "image_bytes"), preprocess
