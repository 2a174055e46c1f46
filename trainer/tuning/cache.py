"""Plans that were chosen before, a small file each."""

import json
import math
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import keras
import platformdirs
import tensorflow as tf

from trainer.aliases import Json, Record
from trainer.config.schema import Config
from trainer.devices import hardware
from trainer.engine import identity
from trainer.engine.prepared import Prepared
from trainer.storage import files

REVISION = 3  # raise it when the plans to try or the rewrites change


def key(config: Config, ready: Prepared) -> str:
    session, devices = ready.session, ready.session.devices
    return identity.digest(
        [
            identity.of_model(session.model),
            identity.of_optimizers(session.state.optimizers),
            identity.of_shapes(ready.feed),
            session.accumulation,
            [devices.labels, hardware.describe(devices.kind), hardware.cpu_features(), os.environ.get("XLA_FLAGS")],
            [REVISION, tf.__version__, keras.__version__],
            asdict(config.compile) | {"cache_dir": None},
            # A much longer run can afford a longer search, and a slower compiler.
            round(math.log(max(ready.situation.steps, 1), 4)),
        ]
    )


def _file(config: Config, name: str) -> Path:
    folder = config.compile.cache_dir or platformdirs.user_cache_path("keras-fast-trainer")
    return Path(folder).expanduser() / f"{name}.json"


def read(config: Config, name: str) -> Json:
    """Whatever the file holds; the caller takes it only if it is a plan that it would try itself."""
    try:
        return json.loads(_file(config, name).read_text())
    except (OSError, ValueError):
        return None


def write(config: Config, name: str, choices: Record) -> None:
    # A cache that cannot be written costs time only.
    with suppress(OSError):
        _file(config, name).parent.mkdir(parents=True, exist_ok=True)
        files.write_json(_file(config, name), choices)
