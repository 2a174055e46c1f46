"""Reading a preset's files wherever it is kept, which KerasHub does not make public."""

from typing import Any


def read_json(preset: str, name: str) -> dict[str, Any] | None:
    """None if the preset has no such file."""
    from keras_hub.src.utils import preset_utils

    return preset_utils.load_json(preset, name) if preset_utils.check_file_exists(preset, name) else None
