"""A folder of images per class, read from disk as they are needed."""

import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from trainer.aliases import Nest
from trainer.data import paths
from trainer.data.batches import Stream, own_rows
from trainer.data.examples import Description, Examples, Inputs, split
from trainer.devices import HOST, Devices
from trainer.errors import BadInput

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp")
LARGEST_SHIFT = 0.125  # of the image's size
PARALLEL = tf.data.AUTOTUNE
type Converter = Callable[[tf.Tensor], tf.Tensor] | None  # a preset's own way to resize and scale an image


def image_folder(
    path: str,
    size: int | list[int],
    channels: int,
    augment: bool,
    validation_fraction: float,
    seed: int | None,
    trained_on: Description | None = None,
    devices: Devices = HOST,
) -> Examples:
    folder = paths.existing(path, folder=True)
    if channels not in (1, 3):
        raise BadInput(f"data.channels={channels} must be 1 or 3.")
    by_class = {one.name: _images_in(one) for one in sorted(folder.iterdir()) if one.is_dir() and not _hidden(one.name)}
    by_class = {name: files for name, files in by_class.items() if files}
    if trained_on:
        if unknown := by_class.keys() - set(trained_on.class_names or []):
            raise BadInput(f"The model was not trained on the class {min(unknown)}. Remove that folder.")
        by_class, augment = {name: by_class.get(name, []) for name in trained_on.class_names or []}, False
    if len(by_class) < 2 or not any(by_class.values()):
        raise BadInput(f"{folder} needs two or more folders of images, one per class. It has {len(by_class)}.")
    files = np.array([file for found in by_class.values() for file in found])
    labels = np.repeat(np.arange(len(by_class), dtype="int32"), [len(found) for found in by_class.values()])
    shape = [*(size if isinstance(size, list) else [size, size]), channels]
    if not devices.agree(zlib.crc32(ascii([file.removeprefix(str(folder)) for file in files]).encode())):
        raise BadInput(f"The workers see different images in {folder}. Give each of them the whole folder.")
    _check_readable(files, devices)
    description = Description([*shape], len(by_class), "classification", class_names=list(by_class), source="images")
    description.mean, description.variance = 127.5, 64.0**2
    train, validation = split(len(files), validation_fraction, seed)
    return Examples(
        ImageFiles(files[train], labels[train], shape, seed, augment, devices),
        ImageFiles(files[validation], labels[validation], shape, seed, False, devices) if len(validation) else None,
        description,
    )


def _hidden(name: str) -> bool:
    return name.startswith((".", "__"))


def _images_in(folder: Path) -> list[str]:
    found = [file for file in sorted(folder.rglob("*")) if file.suffix.lower() in SUFFIXES and file.is_file()]
    return [str(file) for file in found if not any(map(_hidden, file.relative_to(folder).parts))]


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

    def readable(file: tf.Tensor) -> tuple:
        return file, tf.size(_pixels(tf.io.read_file(file)))

    own = files[devices.worker :: devices.workers]
    dataset = (
        tf.data.Dataset.from_tensor_slices(tf.constant(own, tf.string)).map(readable, 4).ignore_errors().batch(1024)
    )
    good = {name.decode() for names, _ in dataset for name in names.numpy()}
    if bad := sorted(
        file for found in devices.all_gather([file for file in own if file not in good]) for file in found
    ):
        more = f" Nor can {len(bad) - 1} more." if len(bad) > 1 else ""
        raise BadInput(f"{bad[0]} cannot be read as an image.{more} Replace or remove it.")


class ImageFiles:
    """Files and their labels, decoded as each batch needs them."""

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

    def converted_by(self, convert: Converter, shape: list[int]) -> ImageFiles:
        return ImageFiles(self._files, self._labels, shape, self._seed, self._augment, self._devices, convert)

    def batched(self, batch_size: int, shuffle: bool) -> Stream:
        @tf.function(autograph=False)
        def load(file: tf.Tensor, label: tf.Tensor, seed: tf.Tensor) -> tuple:
            image = decode(tf.io.read_file(file), self._shape, self._convert)
            return self._augmented(image, seed) if self._augment else image, label

        def open_pass(passes: int) -> tf.data.Dataset:
            # All that is random follows from the seed and the pass, so a resumed run sees the same images.
            random = np.random.default_rng([self._seed, passes])
            order = random.permutation(len(self._files)) if shuffle else np.arange(len(self._files))
            seeds = random.integers(2**31, size=(len(order), 2))
            places, size = own_rows(np.arange(len(order)), batch_size, self._devices)
            rows = (tf.constant(self._files[order[places]], tf.string), self._labels[order[places]], seeds[places])
            return tf.data.Dataset.from_tensor_slices(rows).map(load, PARALLEL).batch(size).prefetch(2)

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
