"""Checkpoints on disk: a folder each, holding a TensorFlow checkpoint and a JSON record."""

import json
import shutil
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tensorflow as tf

from trainer.aliases import Json, Record
from trainer.errors import BadInput
from trainer.storage import files

TENSORS, RECORD, DRAFT = "tensors", "record.json", ".draft"
EARLIER_CALLS_BYTES = 2**30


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
    draft = folder / DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        with tf.device("CPU:0"):
            tf.raw_ops.SaveV2(
                prefix=str(draft / TENSORS),
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=[tf.convert_to_tensor(value) for value in tensors.values()],
            )
        (draft / RECORD).write_text(json.dumps({"crc32": zlib.crc32(text.encode()), "record": json.loads(text)}))
        for path in (*draft.iterdir(), draft):
            files.sync(path)
        # A step can be saved twice, before and after its epoch's end. The first stays until the second is in.
        name = f"step-{step:012d}"
        twins = [path.name for path in listed(folder) if path.name.startswith(name)]
        draft.rename(folder / (f"{twins[-1]}+" if twins else name))
        files.sync(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    for old in listed(folder)[:-keep]:
        # Renamed first, so that a crash cannot leave half a checkpoint under a real name.
        shutil.rmtree(old.rename(draft))


def load_newest(folder: Path) -> Checkpoint | None:
    damaged: list[Path] = []
    for path in reversed(listed(folder)):
        try:
            return Checkpoint(*_read(path), path, damaged)
        except OSError, ValueError, LookupError, TypeError, RuntimeError, tf.errors.OpError:
            damaged.append(path)
    if damaged:
        raise BadInput(f"Every checkpoint in {folder} is damaged. Restore one from a copy, or start a new run.")
    return None


def of_call(folder: Path, index: int) -> Path:
    """Where the last checkpoint of an earlier call of `fit` is kept."""
    return folder / f"call-{index:06d}"


def keep_for_call(folder: Path, index: int, checkpoint: Path, keep: int) -> None:
    """The newest `keep` calls stay, and earlier ones while all together are small."""
    draft, kept = folder / DRAFT, of_call(folder, index)
    shutil.rmtree(draft, ignore_errors=True)
    shutil.copytree(checkpoint, draft / checkpoint.name)
    for path in draft.rglob("*"):
        files.sync(path)
    shutil.rmtree(kept, ignore_errors=True)
    draft.rename(kept)
    size = sum(path.stat().st_size for path in kept.rglob("*"))
    for old in sorted(folder.glob("call-*"))[: -max(keep, EARLIER_CALLS_BYTES // size)]:
        shutil.rmtree(old.rename(draft))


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
    # TensorFlow checks each tensor's checksum as it reads it.
    reader = tf.train.load_checkpoint(str(path / TENSORS))
    tensors = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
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
