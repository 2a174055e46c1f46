"""Ending a run whose other workers have died, or whose all-reduce never finishes.

TensorFlow's own timeout leaves a thread asleep for every collective, until the process can start no more.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import tensorflow as tf

from trainer.devices import cluster
from trainer.devices.group import Devices, on_host
from trainer.errors import TrainerError
from trainer.internals import tf_private

POLL_SECONDS = 1.0
GONE_SECONDS = 10.0
# A worker waits in a collective while another compiles or saves, so it does so for this many times the timeout.
SILENCE_FACTOR = 5
RESUME = "Start all workers again to resume."


@contextmanager
def watching(devices: Devices, timeout_seconds: float, on_loss: Callable[[str], None]) -> Iterator[None]:
    """`on_loss` is given the message, if the process has to end without an exception."""
    if devices.collectives is None:
        yield
        return
    watchdog = Watchdog(devices, timeout_seconds, on_loss)
    thread = threading.Thread(target=watchdog.watch, daemon=True)
    thread.start()
    try:
        yield
    except tf.errors.OpError as error:
        if message := watchdog.explain(error):
            raise TrainerError(message) from None
        raise
    finally:
        watchdog.done.set()


class Watchdog:
    """A thread that looks at the other workers' ports, and at the count of collectives."""

    def __init__(self, devices: Devices, timeout_seconds: float, on_loss: Callable[[str], None]) -> None:
        self._devices, self._on_loss = devices, on_loss
        self._peers = cluster.peers(devices.strategy.cluster_resolver) if devices.workers > 1 else []
        self._gone_seconds = min(timeout_seconds, GONE_SECONDS)
        self._hung_seconds = timeout_seconds * SILENCE_FACTOR
        self._hang: str | None = None
        self._answered = False
        self._counts, self._moved = self._read_counts(), time.monotonic()
        # Collectives that an earlier run left unfinished are no concern of this one.
        self._abandoned = self._counts[0] - self._counts[1]
        self.done = threading.Event()

    def _read_counts(self) -> list[int]:
        with on_host():
            return self._devices.collectives.numpy().tolist()  # type: ignore[union-attr]

    def explain(self, error: tf.errors.OpError) -> str | None:
        """Why a collective failed, if that is for want of another replica."""
        if self._peers and isinstance(error, tf.errors.UnavailableError):
            time.sleep(POLL_SECONDS)  # a dying process may drop its connections before it stops listening
        # A frozen process still listens, but TensorFlow misses its heartbeat, or as the chief its answer to ours.
        silent = error.message.partition("stopped sending heartbeats")[2].split()
        no_chief = "CoordinationService/Heartbeat" in error.message
        lost = [one for one in self._peers if one.task in silent or (no_chief and one.rank == 0) or not one.listens()]
        return self._hang or (f"Lost {', '.join(peer.name for peer in lost)}. {RESUME}" if lost else None)

    def watch(self) -> None:
        seen = dict.fromkeys(self._peers, time.monotonic())
        while not self.done.wait(POLL_SECONDS):
            seen |= {peer: time.monotonic() for peer in self._peers if peer.listens()}
            if gone := [peer.name for peer in self._peers if time.monotonic() - seen[peer] > self._gone_seconds]:
                self._exit(f"{', '.join(gone)} has not answered for {self._gone_seconds:g} s. {RESUME}")
            waited = self._seconds_waiting()
            if self._peers and waited > self._hung_seconds / 2 and not self._answered:
                self._answered = True
                _briefly(tf_private.publish, self._roll_call_key(self._devices.worker))
            if waited > self._hung_seconds:
                self._give_up()
                return

    def _seconds_waiting(self) -> float:
        begun, ended = counts = self._read_counts()
        if counts != self._counts or begun - ended == self._abandoned:
            self._counts, self._moved, self._answered = counts, time.monotonic(), False
        return time.monotonic() - self._moved

    def _roll_call_key(self, worker: int) -> str:
        """Workers that wait in the same collective have ended as many."""
        return f"trainer/waiting/{self._counts[1]}/{worker}"

    def _absent(self) -> list[cluster.Peer]:
        """The workers that have not said that they wait too. The chief keeps the list, so its silence names itself."""
        if not _briefly(tf_private.is_published, self._roll_call_key(self._devices.worker)):
            return [peer for peer in self._peers if peer.rank == 0]
        return [peer for peer in self._peers if not _briefly(tf_private.is_published, self._roll_call_key(peer.rank))]

    def _give_up(self) -> None:
        waited = f"{self._hung_seconds:g} s"
        if self._peers:
            names = ", ".join(peer.name for peer in self._absent() or self._peers)
            self._exit(f"Timed out after {waited} waiting for {names}. Raise distribute.timeout_seconds. {RESUME}")
        self._hang = (
            f"The all-reduce among {', '.join(self._devices.labels)} did not finish in {waited}. "
            "Try distribute.all_reduce=one_device; NCCL_DEBUG=INFO shows what NCCL waits for."
        )
        tf_private.abort_collectives(self._hang)

    def _exit(self, message: str) -> None:
        if not self.done.is_set():
            self._on_loss(message)
            print(f"error: {message}", file=sys.stderr, flush=True)
            # The main thread is blocked inside TensorFlow, where no exception can reach it.
            os._exit(1)


def _briefly(call: Callable[[str], bool], key: str) -> bool:
    """A call to a chief that is frozen never returns."""
    results: list[bool] = []

    def attempt() -> None:
        with suppress(tf.errors.OpError):
            results.append(call(key))

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(POLL_SECONDS)
    return any(results)
