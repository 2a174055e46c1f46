"""The names that splits go by, such as train/ and val/ or x_val. Nothing here loads TensorFlow."""

from collections.abc import Iterable

TRAIN = ("train", "training")
VALIDATION = ("val", "valid", "validation", "dev", "eval")
HELD_OUT = (*VALIDATION, "test", "testing")  # the first that is there validates


def named(names: Iterable[str], kind: tuple[str, ...]) -> list[str]:
    """Those of `names` that are of this kind, in its order."""
    return sorted((name for name in names if name.lower() in kind), key=lambda name: kind.index(name.lower()))
