"""Joining the other workers, and noticing when one is gone."""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from trainer import private
from trainer.config.schema import Distribute
from trainer.errors import BadInput, TrainerError

JOBS = ("chief", "worker")
POLL_SECONDS = 1.0
GONE_SECONDS = 10.0
# A collective gives up after this many times `distribute.timeout_seconds`.
SILENCE_FACTOR = 5


def resolver() -> Any:
    if os.environ.get("TF_CONFIG"):
        try:
            described = json.loads(os.environ["TF_CONFIG"])
            described["cluster"][described["task"]["type"]][int(described["task"]["index"])]
        except (ValueError, LookupError, TypeError):
            raise BadInput(
                'TF_CONFIG must be JSON like {"cluster": {"worker": ["HOST:PORT", ...]}, '
                '"task": {"type": "worker", "index": 0}}, with an index that is in the cluster.'
            ) from None
        return tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return _slurm_resolver()
    raise BadInput(
        "distribute=multi_worker found neither TF_CONFIG nor a SLURM step. "
        "Set one, or try it on this machine with distribute.local_workers=2."
    )


def _slurm_resolver() -> Any:
    """SLURM has bound each task to its GPUs, so the resolver gets counts that let it place the tasks and no more."""
    tasks, gpus = int(os.environ["SLURM_STEP_NUM_TASKS"]), len(tf.config.get_visible_devices("GPU"))
    slurm = tf.distribute.cluster_resolver.SlurmClusterResolver(
        gpus_per_node=tasks, gpus_per_task=1, auto_set_gpu=False
    )
    spec = slurm.cluster_spec()
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        spec, task_type=slurm.task_type, task_id=slurm.task_id, num_accelerators={"GPU": gpus}, rpc_layer="grpc"
    )


def _members(found: Any) -> list[tuple[str, int, str]]:
    jobs = found.cluster_spec().as_dict()
    return [(job, index, address) for job in JOBS for index, address in enumerate(jobs.get(job, []))]


def rank(found: Any) -> int:
    return [member[:2] for member in _members(found)].index((found.task_type, found.task_id))


def _peers(found: Any) -> dict[str, str]:
    others = [member for member in _members(found) if member[:2] != (found.task_type, found.task_id)]
    return {f"{job} {index} ({address})": address for job, index, address in others}


def _listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=POLL_SECONDS * 2).close()
    except OSError:
        return False
    return True


def join(config: Distribute, options: Any) -> Any:
    found = resolver()
    if private.tensorflow_started():
        raise BadInput(
            "Workers must join before TensorFlow starts. Call trainer.start(overrides) before you build the model."
        )
    _wait_for_peers(found, config.timeout_seconds)
    return tf.distribute.MultiWorkerMirroredStrategy(found, options)


def _wait_for_peers(found: Any, patience: float) -> None:
    """TensorFlow's own wait holds Python's lock and names nobody, so each worker first stands at its port itself."""
    own = _members(found)[rank(found)][2]
    host, _, port = own.rpartition(":")
    local = host in ("localhost", "127.0.0.1")
    missing, deadline = _peers(found), time.monotonic() + patience
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        standing = socket.create_server(("127.0.0.1" if local else "", int(port)), family=family, backlog=4096)
    except (OSError, ValueError) as error:
        raise BadInput(f"This worker cannot listen on {own}: {error}. Give it another port.") from None
    with standing:
        while missing := {name: address for name, address in missing.items() if not _listens(address)}:
            if time.monotonic() > deadline:
                raise TrainerError(
                    f"{', '.join(missing)} did not arrive within {patience:g} s. "
                    "Start it, or raise distribute.timeout_seconds."
                )
            time.sleep(POLL_SECONDS / 5)


@contextmanager
def watched(strategy: Any, timeout_seconds: float, on_loss: Callable[[str], None]) -> Iterator[None]:
    """End this process, with a message that names the worker, if another one goes away."""
    found = strategy.cluster_resolver
    with _watchdog(found, min(timeout_seconds, GONE_SECONDS), on_loss):
        try:
            yield
        except tf.errors.OpError as error:
            gone = [name for name, address in _peers(found).items() if not _listens(address)]
            if gone:
                raise TrainerError(f"Lost {', '.join(gone)}. Start all workers again to resume.") from None
            if isinstance(error, tf.errors.DeadlineExceededError):
                stuck = ", ".join(_peers(found))
                raise TrainerError(f"Timed out waiting for {stuck}. Raise distribute.timeout_seconds.") from None
            raise


@contextmanager
def _watchdog(found: Any, patience: float, on_loss: Callable[[str], None]) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        peers = _peers(found)
        seen = dict.fromkeys(peers, time.monotonic())
        while not done.wait(POLL_SECONDS):
            seen |= {name: time.monotonic() for name, address in peers.items() if _listens(address)}
            if (gone := [name for name in peers if time.monotonic() - seen[name] > patience]) and not done.is_set():
                message = f"{', '.join(gone)} has not answered for {patience:g} s. Start all workers again to resume."
                on_loss(message)
                print(f"error: {message}", file=sys.stderr, flush=True)
                # The main thread is blocked inside TensorFlow, where no exception can reach it.
                os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
