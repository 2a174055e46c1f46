"""Checkpoints on disk: a folder each, holding a TensorFlow checkpoint and a JSON record.

Large frozen weights have a folder of their own, named by their digest, which the checkpoints share.
"""

import json
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tensorflow as tf

from trainer.aliases import Json, Record
from trainer.errors import BadInput
from trainer.storage import files

TENSORS, RECORD, DRAFT = "tensors", "record.json", ".draft"
EARLIER_CALLS_BYTES = 2**30
UNREADABLE = (OSError, ValueError, LookupError, TypeError, RuntimeError, tf.errors.OpError)


@dataclass
class Checkpoint:
    """Variables by name, and the JSON record of where the run stood."""

    tensors: dict[str, tf.Tensor]
    record: Record
    path: Path | None = None
    damaged: list[Path] = field(default_factory=list)  # newer ones that could not be read


def listed(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("step-*"))


def save(folder: Path, step: int, checkpoint: Checkpoint, keep: int) -> None:
    tensors = dict(checkpoint.tensors)
    # NaN and infinity are allowed here: a callback's best value may be either.
    text = json.dumps(_without_arrays(checkpoint.record, tensors))
    if frozen := checkpoint.record.get("frozen"):
        apart, shared = {name: tensors.pop(name) for name in frozen["names"]}, _frozen_folder(folder, frozen["digest"])
        if not shared.exists():
            with _drafting(shared) as draft:
                _write_tensors(draft, apart)
    # A step can be saved twice, before and after its epoch's end. The first stays until the second is in.
    name = f"step-{step:012d}"
    twins = [path.name for path in listed(folder) if path.name.startswith(name)]
    with _drafting(folder / (f"{twins[-1]}+" if twins else name)) as draft:
        _write_tensors(draft, tensors)
        (draft / RECORD).write_text(json.dumps({"crc32": zlib.crc32(text.encode()), "record": json.loads(text)}))
    for old in listed(folder)[:-keep]:
        _remove(old)
    for shared in list(folder.glob("frozen-*")):
        if not any(shared.name.removeprefix("frozen-").encode() in one.read_bytes() for one in folder.rglob(RECORD)):
            _remove(shared)


def _frozen_folder(folder: Path, digest: str) -> Path:
    return folder / f"frozen-{digest}"


def load_frozen(folder: Path, digest: str) -> dict[str, tf.Tensor]:
    try:
        return _read_tensors(_frozen_folder(folder, digest))
    except UNREADABLE:
        raise BadInput(
            f"{_frozen_folder(folder, digest)} is missing or damaged, and the model's frozen weights are not those "
            "that it held. Restore it from a copy, or give the model the same frozen weights as before."
        ) from None


@contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    """An empty folder, which becomes `path` once all that is written to it is on the disk."""
    draft = path.with_name(DRAFT)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for part in (*draft.rglob("*"), draft):
            files.sync(part)
        shutil.rmtree(path, ignore_errors=True)
        draft.rename(path)
        files.sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _remove(path: Path) -> None:
    """Renamed first, so that a crash cannot leave half of it under a real name."""
    shutil.rmtree(path.rename(path.with_name(DRAFT)))


def _write_tensors(path: Path, tensors: dict[str, tf.Tensor]) -> None:
    with tf.device("CPU:0"):
        tf.raw_ops.SaveV2(
            prefix=str(path / TENSORS),
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=[tf.convert_to_tensor(value) for value in tensors.values()],
        )


def _read_tensors(path: Path) -> dict[str, tf.Tensor]:
    """TensorFlow checks each one's checksum as it reads it."""
    reader = tf.train.load_checkpoint(str(path / TENSORS))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def load_newest(folder: Path) -> Checkpoint | None:
    damaged: list[Path] = []
    for path in reversed(listed(folder)):
        try:
            return Checkpoint(*_read(path), path, damaged)
        except UNREADABLE:
            damaged.append(path)
    if damaged:
        raise BadInput(f"Every checkpoint in {folder} is damaged. Restore one from a copy, or start a new run.")
    return None


def of_call(folder: Path, index: int) -> Path:
    """Where the last checkpoint of an earlier call of `fit` is kept."""
    return folder / f"call-{index:06d}"


def keep_for_call(folder: Path, index: int, checkpoint: Path, keep: int) -> None:
    """The newest `keep` calls stay, and earlier ones while all together are small."""
    with _drafting(kept := of_call(folder, index)) as draft:
        shutil.copytree(checkpoint, draft / checkpoint.name)
    # Each call may have frozen other weights.
    size = _bytes_in(kept) + max(map(_bytes_in, folder.glob("frozen-*")), default=0)
    for old in sorted(folder.glob("call-*"))[: -max(keep, EARLIER_CALLS_BYTES // size)]:
        _remove(old)


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))


def set_aside(damaged: list[Path]) -> None:
    """Damaged checkpoints must not count as newer than those to come."""
    for path in damaged:
        aside = path.with_name(f"damaged-{path.name}")
        shutil.rmtree(aside, ignore_errors=True)
        path.rename(aside)


def _read(path: Path) -> tuple[dict[str, tf.Tensor], Record]:
    stored = json.loads((path / RECORD).read_text())
    if zlib.crc32(json.dumps(stored["record"]).encode()) != stored["crc32"]:
        raise ValueError("wrong checksum")
    tensors = _read_tensors(path)
    return tensors, _with_arrays(stored["record"], tensors)


def _without_arrays(value: object, tensors: dict[str, tf.Tensor]) -> Json:
    """Arrays in the record, such as a callback's best weights, are stored among the tensors."""
    if isinstance(value, dict):
        return {key: _without_arrays(item, tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_arrays(item, tensors) for item in value]
    if isinstance(value, np.ndarray | tf.Tensor):
        name = f"record/{len(tensors)}"
        tensors[name] = value
        return {"$tensor": name}
    return value.item() if isinstance(value, np.generic) else value


def _with_arrays(value: Json, tensors: dict[str, tf.Tensor]) -> Json:
    if isinstance(value, dict):
        if "$tensor" in value:
            return tensors.pop(value["$tensor"])
        return {key: _with_arrays(item, tensors) for key, item in value.items()}
    return [_with_arrays(item, tensors) for item in value] if isinstance(value, list) else value
