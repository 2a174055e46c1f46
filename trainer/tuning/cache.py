"""What earlier runs found out about a model's plans, a small file each."""

import json
import math
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import keras
import tensorflow as tf

from trainer.aliases import Record
from trainer.config.environment import cache_folder
from trainer.config.schema import Config
from trainer.devices import hardware
from trainer.engine import identity, probe
from trainer.engine.prepared import Prepared
from trainer.storage import files

REVISION = 10  # raise it when the plans to try or the rewrites change


@dataclass
class Remembered:
    """Plans are stored as `Plan.measured` gives them."""

    leader: Record
    pays_after: float  # steps, by which the leader has made up for its compiling
    beaten: list[Record] = field(default_factory=list)
    stopped_after: float = math.inf  # steps, if the last run ended before its planned length
    fingerprint: str | None = None

    def pays(self, planned_steps: int) -> bool:
        return min(planned_steps, self.stopped_after) >= self.pays_after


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
        ]
    )


def _file(config: Config, name: str) -> Path:
    return cache_folder(config.compile.cache_dir) / f"{name}.json"


def _fingerprint(ready: Prepared) -> str | None:
    """The model's code may have changed where its structure has not."""
    if ready.situation.steady_shapes or not ready.session.probe.graph:
        return ready.session.probe.fingerprint
    return probe.trace(ready.model, ready.feed.spec).fingerprint  # the first batch may have any shape


def read(config: Config, name: str, ready: Prepared) -> Remembered | None:
    """The caller takes a plan from it only if it is one that it would try itself."""
    try:
        text = _file(config, name).read_text()
    except OSError, ValueError:
        text = ""
    try:
        found = Remembered(**json.loads(ready.session.devices.from_chief(text)))
        found.pays_after, found.beaten = float(found.pays_after), list(found.beaten)
        found.stopped_after = math.inf if found.stopped_after is None else float(found.stopped_after)
    except ValueError, TypeError:
        return None
    return found if found.fingerprint == ready.session.devices.from_chief(_fingerprint(ready)) else None


def write(config: Config, name: str, ready: Prepared, remembered: Remembered) -> None:
    # A cache that cannot be written costs time only.
    with suppress(OSError):
        _file(config, name).parent.mkdir(parents=True, exist_ok=True)
        files.write_json(_file(config, name), asdict(remembered) | {"fingerprint": _fingerprint(ready)})
