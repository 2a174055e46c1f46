"""Telling folders such as train/ and val/ from classes. Nothing here loads TensorFlow."""

from collections.abc import Iterable

TRAIN = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "dev", "eval", "test", "testing")  # the first that is there validates


def named(names: Iterable[str], kind: tuple[str, ...]) -> list[str]:
    """Those of `names` that are of this kind, in its order."""
    return sorted((name for name in names if name.lower() in kind), key=lambda name: kind.index(name.lower()))
