"""Faults of the machine, which are nobody's bug and so get a message in place of a traceback."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from trainer.config.schema import Config
from trainer.errors import TrainerError
from trainer.storage.run_folder import RunFolder

DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EPERM, errno.EROFS)


def how_to_resume(config: Config, folder: RunFolder) -> str:
    return f"Go on with: trainer resume {folder.quoted}" if config.model else "Run it again to go on."


@contextmanager
def explained(config: Config, folder: RunFolder | None) -> Iterator[None]:
    try:
        yield
    except (OSError, tf.errors.OpError, MemoryError) as error:
        text = str(error)
        reason = next((os.strerror(code) for code in DISK_FAULTS if os.strerror(code) in text), None)
        unnamed = isinstance(error, OSError) and error.filename is None
        if reason and folder and (unnamed or str(folder.path) in text):
            raise TrainerError(
                f"Cannot write to {folder.path}: {reason}. The last checkpoint is intact. "
                f"Make room or fix the permissions. {how_to_resume(config, folder)}"
            ) from error
        if isinstance(error, tf.errors.ResourceExhaustedError | MemoryError):
            raise TrainerError(
                "Out of memory. Lower train.batch_size, with train.accumulation_steps to make up for it, "
                "or use mixed precision or compile.recompute=true."
            ) from error
        raise
