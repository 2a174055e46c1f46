"""The plain attributes of a user's object, such as a callback or a `PyDataset`: as a digest, and for a checkpoint."""

import collections
import functools
import hashlib
import inspect
import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.aliases import Json, Record

SCALARS = (bool, int, float, str, type(None))
CONTAINERS = {kind.__name__: kind for kind in (tuple, set, frozenset, collections.deque)}
# Keras sets these for each call.
OF_THE_CALL = ("params", "validation_data")
WITH_CODE = "+code"  # marks a digest that covers bytecode, which each version of Python writes its own way


class NotPlain(Exception):
    """The value is, or holds, an object that a checkpoint cannot."""


def stored(value: Any) -> Json:
    """As JSON with arrays among it. A dict with one key that starts with `$` says what else it was."""
    if isinstance(value, np.memmap):  # which may be far larger than the memory
        raise NotPlain
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if type(value) in SCALARS:
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value
    if isinstance(value, np.ndarray):
        return {"$array": stored(value.tolist()), "dtype": value.dtype.str}
    if isinstance(value, keras.Variable | tf.Variable | tf.Tensor) and tf.as_dtype(value.dtype).is_numeric:
        return {"$constant" if isinstance(value, tf.Tensor) else "$variable": np.asarray(value.numpy())}
    if isinstance(value, list):
        return [stored(item) for item in value]
    if isinstance(value, dict):
        return {"$dict": [[stored(key), stored(item)] for key, item in value.items()]}
    if type(value) in CONTAINERS.values():
        return {f"${type(value).__name__}": [stored(item) for item in value]}
    raise NotPlain


def restored(value: Json, present: Any = None) -> Any:
    """`present` is what the attribute holds now. Its variables and containers are kept, since others may hold them."""
    if isinstance(value, list):
        olds = present if isinstance(present, list) else []
        items = [restored(item, olds[place] if place < len(olds) else None) for place, item in enumerate(value)]
        olds[:] = items
        return olds
    if isinstance(value, np.generic):
        return np.asarray(value)
    if not (isinstance(value, dict) and (kind := next(iter(value), "")).startswith("$")):
        return value
    held = value[kind]
    if kind == "$variable" and isinstance(present, keras.Variable | tf.Variable):
        present.assign(held)
        return present
    if kind == "$dict":
        mapping = present if isinstance(present, dict) else {}
        pairs = [(key := restored(name), restored(item, mapping.get(key))) for name, item in held]
        mapping.clear()
        mapping.update(pairs)
        return mapping
    if kind == "$deque":
        return collections.deque(restored(held), getattr(present, "maxlen", None))
    if kind == "$array":
        return np.array(restored(held), value["dtype"])
    makers = {"$variable": tf.Variable, "$constant": tf.constant}
    return makers[kind](held) if kind in makers else CONTAINERS[kind[1:]](restored(held))


def digest(value: Any, in_any_order: bool = False, depth: int = 3) -> str:
    """Of plain values, of a function's code and what it closes over, and of other objects' classes and attributes."""

    def of(item: Any, deeper: int = 0) -> str:
        return digest(item, in_any_order, depth - deeper)

    if isinstance(value, keras.Variable | tf.Variable | tf.Tensor) and not tf.is_symbolic_tensor(value):
        value = np.asarray(value.numpy()) if tf.as_dtype(value.dtype).is_numpy_compatible else None
    if isinstance(value, np.memmap):
        value = (str(value.filename), value.shape)
    if isinstance(value, np.ndarray | np.generic):
        return of(value.tolist()) if value.dtype == object else _of_array(np.asarray(value), in_any_order)
    if isinstance(value, (*SCALARS, bytes, range, os.PathLike)):
        parts = [repr(value)]
    elif isinstance(value, dict):
        parts = sorted(of(key) + of(item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        parts = [repr(item) if type(item) in SCALARS else of(item) for item in value]
        parts = sorted(parts) if in_any_order or isinstance(value, set | frozenset) else parts
    elif hasattr(value, "to_numpy"):  # a table of pandas
        parts = [of(value.to_numpy())]
    elif depth > 0 and not isinstance(value, keras.Layer | keras.Optimizer) and not inspect.ismodule(value):
        parts = [type(value).__name__, of(_insides(value), deeper=1)]
    else:
        parts = [type(value).__name__]
    joined = "\0".join(parts)
    hashed = hashlib.sha256(joined.encode(errors="replace")).hexdigest()[:16]
    return hashed + WITH_CODE * (inspect.iscode(value) or has_code(joined))


def has_code(digested: Json) -> bool:
    return isinstance(digested, str) and WITH_CODE in digested


def _insides(value: Any) -> Any:
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return value.__func__
    if inspect.isfunction(value):
        found = inspect.getclosurevars(value)
        numbers = {name: one for name, one in {**found.globals, **found.nonlocals}.items() if isinstance(one, SCALARS)}
        return [value.__code__, value.__defaults__, numbers]
    if inspect.iscode(value):
        return [value.co_code, value.co_consts, value.co_names]
    return {} if inspect.isclass(value) else public(value)


def public(owner: object) -> dict[str, Any]:
    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if not name.startswith("_")}


def _of_array(array: np.ndarray, in_any_order: bool) -> str:
    rows = np.ascontiguousarray(array).reshape(len(array) if array.ndim and array.size else 1, -1).view(np.uint8)
    with tf.device("CPU:0"):
        pieces = np.array_split(rows, rows.nbytes // 2**26 + 1)  # so that a large array is not copied whole
        prints = np.concatenate(
            [tf.fingerprint(piece).numpy().view(np.uint64).ravel() for piece in pieces if piece.size] or [[]]
        )
    described = f"{array.shape}{array.dtype}".encode()
    return hashlib.sha256(described + (np.sort(prints) if in_any_order else prints).tobytes()).hexdigest()[:16]


class Watch:
    """Which of an object's attributes change from now on. The others are settings, which a resumed script sets anew."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._before = {name: self._mark(value) for name, value in vars(owner).items()}

    @staticmethod
    def _mark(value: Any) -> object:
        try:
            return digest(stored(value))
        except NotPlain, RecursionError:
            return id(value)

    def memory(self) -> Record:
        """`lost` names the attributes that have changed and cannot be stored."""
        kept, lost = {}, []
        for name, value in list(vars(self._owner).items()):
            if name not in OF_THE_CALL and (mark := self._mark(value)) != self._before.get(name):
                if isinstance(mark, str):
                    kept[name] = stored(value)
                else:
                    lost.append(name)
        return {"attributes": kept, "lost": lost}

    def recall(self, memory: Record) -> None:
        held = vars(self._owner)
        held.update({name: restored(value, held.get(name)) for name, value in memory["attributes"].items()})
