"""What a run takes from its environment: the cache folder, and secrets, which it must not store."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import platformdirs

from trainer.aliases import Json

SECRET_NAME = re.compile(r"TOKEN|SECRET|PASS(WORD|WD|PHRASE)|CREDENTIAL|AUTH|(^|_)(API)?KEY($|_)|_(URL|URI|DSN)$", re.I)
SHORTEST_SECRET = 6  # a shorter value, such as "true", would match ordinary settings


def cache_folder(asked: str | None) -> Path:
    return Path(asked or platformdirs.user_cache_path("keras-fast-trainer")).expanduser()


def map_text(function: Callable[[str], str], value: Json) -> Json:
    if isinstance(value, dict):
        return {key: map_text(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def without_secrets(value: Json) -> Json:
    """Each secret becomes the interpolation that reads it from the environment again."""
    secrets = {
        text: name for name, text in os.environ.items() if SECRET_NAME.search(name) and len(text) >= SHORTEST_SECRET
    }
    if not secrets:
        return value
    pattern = re.compile("|".join(map(re.escape, sorted(secrets, key=len, reverse=True))))
    return map_text(lambda text: pattern.sub(lambda found: f"${{oc.env:{secrets[found[0]]}}}", text), value)


def as_literal(value: Json) -> Json:
    """A saved config is resolved already, so a `${` in it is only text, unless it stands for a secret."""
    return map_text(lambda text: re.sub(r"\$\{(?!oc\.env:)", r"\\${", text), value)
