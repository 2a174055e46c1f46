"""Next-character training on a text file."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from trainer.aliases import Nest
from trainer.data import paths, text_files
from trainer.data.examples import Description, Examples, Inputs
from trainer.errors import BadInput

UNKNOWN = "\ufffd"  # token 0, for a character that the training text lacks


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _tokens(points: np.ndarray, alphabet: np.ndarray) -> np.ndarray:
    table = np.zeros(max(points.max(initial=0), alphabet.max()) + 1, "int32")
    table[alphabet] = np.arange(1, len(alphabet) + 1)
    return table[points]


def text_file(
    path: str, length: int, encoding: str, validation_fraction: float, trained_on: Description | None = None
) -> Examples:
    text = text_files.whole(paths.existing(path), encoding)
    # Editors differ in how they end a file, which would move the edge of what is held out. Earlier runs kept the end.
    trimmed = not trained_on or trained_on.encoding.get("trimmed", False)
    points = _code_points(text.rstrip() + "\n" if trimmed else text)
    windows = (len(points) - 1) // length
    held_out = int(np.ceil(windows * validation_fraction))
    if windows <= held_out:
        raise BadInput(f"{path} has {len(points)} characters, too few for data.length={length}. Lower that.")
    # The text's end is held out whole: random windows would each have their neighbours in the training set.
    edge = windows - held_out
    alphabet = _alphabet(trained_on) if trained_on else np.unique(points[: edge * length + 1])
    tokens = _tokens(points, alphabet)
    x, y = (tokens[start : start + windows * length].reshape(windows, length) for start in (0, 1))
    names = [UNKNOWN, *map(chr, alphabet)]
    description = Description([length], len(names), "next_token", vocabulary=len(names), class_names=names)
    description.source, description.encoding = "text", {"encoding": encoding, "trimmed": trimmed}
    return Examples((x[:edge], y[:edge]), (x[edge:], y[edge:]) if held_out else None, description)


def _alphabet(description: Description) -> np.ndarray:
    return np.array([ord(name) for name in (description.class_names or [])[1:]])


def read_inputs(path: Path, description: Description) -> tuple[Inputs, dict[str, list]]:
    """Each line is a prompt. The model is causal, so what pads a short one on the right changes nothing."""
    lines = text_files.lines(path, description.encoding["encoding"])
    length = description.input_shape[0] or 0
    rows = [_tokens(_code_points(line), _alphabet(description))[-length:] for line in lines]
    x = np.stack([np.pad(row, (0, length - len(row))) for row in rows])
    return x, {"text": lines, "position": [len(row) - 1 for row in rows]}


def serving_inputs(description: Description) -> tuple[Nest, Callable]:
    alphabet, length = tf.constant(_alphabet(description), tf.int32), description.input_shape[0] or 0

    def preprocess(text: tf.Tensor) -> tf.Tensor:
        points = tf.strings.unicode_decode(text, "UTF-8")[:, -length:].to_tensor(-1, shape=[None, length])
        matches = tf.equal(points[..., None], alphabet)
        return tf.where(tf.reduce_any(matches, -1), tf.argmax(matches, -1, tf.int32) + 1, 0)

    return tf.TensorSpec([None], tf.string, "text"), preprocess
