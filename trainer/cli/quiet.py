"""Starting TensorFlow quickly, and without its chatter."""

import gc
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from trainer.compilation import legality
from trainer.config.schema import Config
from trainer.internals.late_imports import until_first_use
from trainer.run.startup import start_tensorflow

if TYPE_CHECKING:
    from trainer.devices import Devices

# These are written before TensorFlow reads its log level. A missing CUDA driver is no error on a machine without a
# GPU, and on one with a GPU we say so ourselves.
CHATTER = re.compile(
    r"[IW]\d{4} |WARNING: All log messages before|To enable the following instructions|.*failed call to cuInit"
    r"|=== Source Location Trace|external/xla/|\s*$"
)


def start(config: Config) -> Devices:
    legality.check_config(config)  # at once, since loading takes seconds
    load_tensorflow()
    return start_tensorflow(config)


def load_tensorflow(warnings: bool = False) -> None:
    """With `warnings`, it shows why CUDA does not load. Setting TF_CPP_MIN_LOG_LEVEL yourself shows that level."""
    # Child processes inherit the level, and must be able to tell ours from the user's.
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ and not os.environ.get("TRAINER_QUIET"):
        return
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="1" if warnings else "2", TRAINER_QUIET="1")
    with nullcontext() if warnings else _filtered_stderr(), _kept_from_the_collector(), until_first_use():
        import keras  # noqa: F401
        import tensorflow as tf

        tf.get_logger().setLevel(logging.ERROR)
        tf.config.list_physical_devices()


@contextmanager
def _kept_from_the_collector() -> Iterator[None]:
    """Python would search TensorFlow's modules for garbage again and again, and for a whole second at exit."""
    if "tensorflow" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _filtered_stderr() -> Iterator[None]:
    original = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as caught:
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            caught.seek(0)
            sys.stderr.writelines(line for line in caught if not CHATTER.match(line))
