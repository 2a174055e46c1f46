"""What the config of a run from an earlier release means today."""

import json
from dataclasses import asdict
from pathlib import Path

from trainer.aliases import Record
from trainer.config.schema import Config, flatten
from trainer.data import splits


def upgraded(config: Record, data_file: Path) -> Record:
    """A run that took train/ and val/ for classes has a model that fits only that reading of its folder."""
    try:
        data = json.loads(data_file.read_text(encoding="utf-8"))
        is_earlier = data["source"] in ("images", "preset_images") and "splits" not in data["encoding"]
        if is_earlier and len(splits.named(data["class_names"], splits.TRAIN + splits.HELD_OUT)) > 1:
            return config | {"data": config["data"] | {"splits": False}}
    except OSError, ValueError, LookupError, TypeError:
        pass
    return config


def differs_by_release_alone(key: str, stored: Record, now: Record) -> bool:
    """Of a key that has another value, or none, in the stored config. Both configs are flat."""
    if key == "train.keep_best" and key in stored:
        # Its default was false, before it came to depend on the data.
        return (stored[key], now[key]) == (False, None) and "data.header" not in stored
    # A key that a later release added is no change while it has its default.
    defaults = flatten(asdict(Config())) | {"data.drop_unlabelled": False, "data.balance_classes": False}
    return key not in stored and key in defaults and now[key] == defaults[key]
