"""The numbers and switches among the arguments of `Model.fit`, checked, and in one form each."""

import numbers
import warnings
from typing import Any

import keras

from trainer.errors import BadInput

UNSET = (None, 0, -1)  # for a number of steps, all of which Keras takes to mean the whole data


def settled(call: dict[str, Any]) -> dict[str, Any]:
    call = dict(call)
    for name in ("epochs", "initial_epoch"):
        call[name] = _whole(name, call[name], least=0)
    for name in ("batch_size", "validation_batch_size"):
        call[name] = _whole(name, call[name], least=1) if call[name] else None
    for name in ("steps_per_epoch", "validation_steps"):
        call[name] = None if call[name] in UNSET else _whole(name, call[name], least=1)
        call[name] = _capped("steps_per_epoch", call[name], keras.config.max_steps_per_epoch())
    call["epochs"] = _capped("epochs", call["epochs"], keras.config.max_epochs())
    every = call["validation_freq"]
    if call["validation_data"] is None and not call["validation_split"]:
        call["validation_freq"] = 1
    elif isinstance(every, list | tuple | set | range):
        call["validation_freq"] = [_whole("validation_freq", epoch, least=0) for epoch in every]
    else:
        call["validation_freq"] = _whole("validation_freq", every, least=1)
    split = call["validation_split"] or 0
    if call["validation_data"] is None and not (isinstance(split, numbers.Real) and 0 <= float(split) < 1):
        raise BadInput(f"validation_split={split!r} is no fraction. Give a number from 0 up to 1.")
    if call["verbose"] not in ("auto", 0, 1, 2):
        raise BadInput(f'verbose={call["verbose"]!r} is not known. Use "auto", 0, 1 or 2.')
    call["verbose"] = 1 if call["verbose"] == "auto" else int(call["verbose"])
    # "batch" has Keras shuffle the rows within each batch of arrays, which changes no update.
    within_batches = call["shuffle"] == "batch" and not isinstance(call["x"], keras.utils.PyDataset)
    call["shuffle"] = bool(call["shuffle"]) and not within_batches
    return call


def _whole(name: str, value: Any, least: int) -> int:
    try:
        if value == int(value) >= least:
            return int(value)
    except TypeError, ValueError, OverflowError:
        pass
    raise BadInput(f"{name}={value!r} cannot be used. Give a whole number, {least} or more.")


def _capped(name: str, value: int | None, most: int | None) -> int | None:
    """By `keras.config.set_max_epochs` and its twin, which shorten any script for a try."""
    if most and (value is None or most < value):
        warnings.warn(f"keras.config limits {name} to {most}.", stacklevel=1)
        return most
    return value
