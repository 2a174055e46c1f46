"""Naming a run's folder, and holding it while the run lasts. Nothing here loads TensorFlow."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.compilation.plan import compile_group
from trainer.config import targets
from trainer.config.names import slug
from trainer.config.schema import Config
from trainer.storage.run_folder import RunFolder


def new_path(config: Config) -> Path:
    model, data = (targets.short_name(group.get("_target_")) for group in (config.model, config.data))
    mode = "auto" if config.compile.measure else compile_group(config.compile.run_eagerly, config.compile.jit_compile)
    source = config.data.get("name") or Path(str(config.data.get("path") or data)).stem
    parts = [time.strftime("%Y%m%d-%H%M%S"), Path(str(config.model.get("name") or model)).name, source, mode]
    parts += [config.distribute.strategy] if config.distribute.strategy != "single" else []
    return Path("runs", slug("-".join(map(str, [*parts, secrets.token_hex(2)]))))


@contextmanager
def claimed(
    path: str | Path | None, config: Config, resuming: bool, is_chief: bool = True
) -> Iterator[RunFolder | None]:
    """The chief takes the folder, and other workers only read it. One that was made for nothing is removed."""
    folder = RunFolder(path) if path else None
    if folder is None or not is_chief:
        yield folder
        return
    is_new = not folder.path.exists()
    folder.claim(config, resuming)
    try:
        yield folder
    finally:
        if is_new:
            folder.remove_if_empty()
        folder.release()
