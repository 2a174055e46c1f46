"""Finding and joining the other workers."""

import json
import os
import socket
import time
from typing import NamedTuple

import tensorflow as tf

from trainer.config.schema import Distribute
from trainer.errors import BadInput, TrainerError
from trainer.internals import tf_private

type Resolver = tf.distribute.cluster_resolver.ClusterResolver

JOBS = ("chief", "worker")
CONNECT_SECONDS = 2.0
RETRY_SECONDS = 0.2


class Peer(NamedTuple):
    """Another worker."""

    rank: int
    job: str
    number: int  # within its job
    address: str

    @property
    def name(self) -> str:
        return f"{self.job} {self.number} ({self.address})"

    @property
    def task(self) -> str:
        return f"/job:{self.job}/replica:0/task:{self.number}"

    def listens(self) -> bool:
        host, _, port = self.address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=CONNECT_SECONDS).close()
        except OSError:
            return False
        return True


def resolver(config: Distribute) -> Resolver:
    if os.environ.get("TF_CONFIG"):
        try:
            described = json.loads(os.environ["TF_CONFIG"])
            described["cluster"][described["task"]["type"]][int(described["task"]["index"])]
        except ValueError, LookupError, TypeError:
            raise BadInput(
                'TF_CONFIG must be JSON like {"cluster": {"worker": ["HOST:PORT", ...]}, '
                '"task": {"type": "worker", "index": 0}}, with an index that is in the cluster.'
            ) from None
        return tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return _slurm_resolver(config.port)
    raise BadInput(
        "distribute=multi_worker found neither TF_CONFIG nor a SLURM step. "
        "Set one, or try it on this machine with distribute.local_workers=2."
    )


def _slurm_resolver(port: int) -> Resolver:
    """SLURM has bound each task to its GPUs, so the resolver gets counts that let it place the tasks and no more."""
    tasks, gpus = int(os.environ["SLURM_STEP_NUM_TASKS"]), len(tf.config.get_visible_devices("GPU"))
    slurm = tf.distribute.cluster_resolver.SlurmClusterResolver(
        port_base=port, gpus_per_node=tasks, gpus_per_task=1, auto_set_gpu=False
    )
    spec = slurm.cluster_spec()
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        spec, task_type=slurm.task_type, task_id=slurm.task_id, num_accelerators={"GPU": gpus}, rpc_layer="grpc"
    )


def _members(found: Resolver) -> list[tuple[str, int, str]]:
    jobs = found.cluster_spec().as_dict()
    return [(job, index, address) for job in JOBS for index, address in enumerate(jobs.get(job, []))]


def rank(found: Resolver) -> int:
    return [member[:2] for member in _members(found)].index((found.task_type, found.task_id))


def peers(found: Resolver) -> list[Peer]:
    return [Peer(place, *member) for place, member in enumerate(_members(found)) if place != rank(found)]


def join(config: Distribute, options: tf.distribute.experimental.CommunicationOptions) -> tf.distribute.Strategy:
    found = resolver(config)
    if tf_private.tensorflow_started():
        raise BadInput(
            "Workers must join before TensorFlow starts. Call trainer.start(overrides) before you build the model."
        )
    _wait_for_peers(found, config.timeout_seconds)
    return tf.distribute.MultiWorkerMirroredStrategy(found, options)


def _wait_for_peers(found: Resolver, patience: float) -> None:
    """TensorFlow's own wait holds Python's lock and names nobody, so each worker first stands at its port itself."""
    own = _members(found)[rank(found)][2]
    host, _, port = own.rpartition(":")
    local = host in ("localhost", "127.0.0.1")
    missing, deadline = peers(found), time.monotonic() + patience
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        standing = socket.create_server(("127.0.0.1" if local else "", int(port)), family=family, backlog=4096)
    except (OSError, ValueError) as error:
        raise BadInput(
            f"This worker cannot listen on {own}: {error}. "
            "Give it another port: in TF_CONFIG, or under SLURM by distribute.port."
        ) from None
    with standing:
        while missing := [peer for peer in missing if not peer.listens()]:
            if time.monotonic() > deadline:
                raise TrainerError(
                    f"{', '.join(peer.name for peer in missing)} did not arrive within {patience:g} s. "
                    "Start it, or raise distribute.timeout_seconds."
                )
            time.sleep(RETRY_SECONDS)
