"""Memory that this process has freed: kept for the next step, or handed back to make room for another plan."""

import ctypes
import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import tensorflow as tf

from trainer.devices import memory

CHUNK = 2**21  # bytes; small enough to fill the pool's gaps
WORTH_RELEASING = 0.1  # of what the process holds, since the next step must fetch the pages again
TRIM_SECONDS = 0.2
# By glibc's numbers for them: M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD and M_MMAP_MAX. A thread's heaps are of
# 64 MB, and a padding of that size keeps an empty one. The usual values are those that glibc's own adjustment ends at.
KEEPING = {-1: 2**31 - 1, -2: 2**26, -3: 2**25, -4: 0}
USUAL = {-1: 2**26, -2: 2**17, -3: 2**25, -4: 2**16}
RETURNING = USUAL | {-1: 2**20, -3: 2**18}

_held_after_trim = 0
_settings = USUAL
_is_scarce = False


def keep(wanted: bool) -> None:
    """glibc unmaps a step's tensors as they are freed. Faulting them in again takes a fifth of a step on kernels."""
    global _settings
    if (settings := RETURNING if _is_scarce else KEEPING if wanted else USUAL) is not _settings:
        _settings = settings
        for parameter, value in settings.items():
            getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)(parameter, value)


def set_scarce(is_scarce: bool) -> None:
    """While memory is, each tensor goes back to the system as it is freed. Gaps in the heaps would add half again."""
    global _is_scarce
    _is_scarce = is_scarce
    keep(False)


def trim() -> None:
    """glibc keeps what a compiler has freed, in pieces too small for a tensor. Other C libraries have no such call."""
    global _held_after_trim
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)
    _held_after_trim = memory.held()


@contextmanager
def trimming() -> Iterator[None]:
    """Around a compilation, whose threads each free into an arena that the others do not use."""
    done = threading.Event()

    def keep_trimming() -> None:
        while not done.wait(TRIM_SECONDS):
            trim()

    thread = threading.Thread(target=keep_trimming, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        trim()  # the last one may have come in the middle of a step, which says nothing of what is idle later


def release_tensors() -> bool:
    """The pages of the tensors that steps have freed. Returns whether there were enough to release."""
    if sys.platform != "linux":
        return False
    if _release_pool():
        return True
    # Without a pool they are glibc's, which keeps a graph's small tensors and maps XLA's large buffer beside them.
    if is_worth := memory.held() - _held_after_trim >= WORTH_RELEASING * memory.held():
        trim()
    return is_worth


def _release_pool() -> bool:
    """With oneDNN, TensorFlow keeps freed tensors in a pool that never shrinks, and XLA's one large buffer does not fit
    the gaps that a graph's tensors leave. So we take those gaps as tensors of our own, and discard their pages.
    """
    try:
        pool = tf.config.experimental.get_memory_info("CPU:0")
    except ValueError:  # there is no pool
        return False
    held, idle = memory.held(), pool["peak"] - pool["current"]
    if idle < WORTH_RELEASING * held:
        return False
    madvise, taken = ctypes.CDLL(None).madvise, []
    # The pool also has room that was never touched, which may be handed out first. It ends at the machine's memory.
    wanted = min(4 * idle, psutil.virtual_memory().total // 2)
    with tf.device("CPU:0"), suppress(tf.errors.ResourceExhaustedError):
        for _ in range(wanted // CHUNK):
            taken.append(tf.raw_ops.Empty(shape=[CHUNK // 4], dtype=tf.float32))
            first_page = -(-np.from_dlpack(taken[-1]).ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
            madvise(ctypes.c_void_p(first_page), ctypes.c_size_t(CHUNK - mmap.PAGESIZE), mmap.MADV_DONTNEED)
    taken.clear()
    tf.config.experimental.reset_memory_stats("CPU:0")
    return True
