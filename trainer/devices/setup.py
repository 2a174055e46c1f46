"""From the `distribute` config to devices and a strategy."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from trainer import private
from trainer.config.schema import Distribute
from trainer.devices import cluster, hardware
from trainer.devices.group import Devices
from trainer.errors import BadInput, suggest

# Split GPUs need a stated size, and TensorFlow cannot tell a GPU's memory without taking it.
VIRTUAL_GPU_MEGABYTES = 1024
CROSS_DEVICE_OPS = {
    "nccl": tf.distribute.NcclAllReduce,
    "hierarchical_copy": tf.distribute.HierarchicalCopyAllReduce,
    "one_device": tf.distribute.ReductionToOneDevice,
}
# Strategies outlive a run: a cluster is joined once per process, and a kept trace belongs to its strategy.
_selected: dict[str, Devices] = {}


def select(config: Distribute, users_strategy: Any = None) -> Devices:
    """`users_strategy` is the one that the model was built under, which settles the choice."""
    if users_strategy is not None:
        return _devices_of(users_strategy, config)
    key = "cluster" if config.strategy == "multi_worker" else repr(config)
    if key not in _selected:
        _selected[key] = _tpu(config) if config.strategy == "tpu" else _select(config)
    return _selected[key]


def _select(config: Distribute) -> Devices:
    kind, notes = _kind(config)
    if not private.tensorflow_started():
        _configure(config, kind)
    if config.strategy == "multi_worker":
        devices = _devices_of(cluster.join(config, _options(config)), config)
    else:
        names = _names(config, kind)
        if config.strategy == "single" and len(names) > 1 and kind == "GPU":
            notes.append(f"{len(names) - 1} more GPUs sit idle; distribute=mirrored uses them.")
        if config.strategy == "mirrored" and len(names) == 1:
            notes.append("There is one device to mirror; distribute.virtual_devices=2 splits it, to try several.")
        several = config.strategy == "mirrored" and (len(names) > 1 or config.devices)
        devices = _devices_of(_mirrored(names, kind, config), config) if several else Devices(names[:1])
    devices.notes += notes
    return devices


def _kind(config: Distribute) -> tuple[str, list[str]]:
    if config.device == "cpu" or all("CPU" in name.upper() for name in config.devices or [""]):
        if private.tensorflow_started() and tf.config.get_visible_devices("GPU") and config.strategy == "single":
            raise BadInput("The model is on the GPU already. Call trainer.start(overrides) before you build it.")
        return "CPU", []
    if tf.config.get_visible_devices("GPU"):
        return "GPU", []
    if hardware.has_nvidia_gpu():
        unusable = f"This machine has an NVIDIA GPU that TensorFlow cannot use. {hardware.GPU_REMEDY}"
        if config.device == "gpu":
            raise BadInput(f"{unusable} distribute.device=cpu trains without it.")
        return "CPU", [unusable]
    return "CPU", ["This machine has no GPU, so the run is on the CPU."] if config.device == "gpu" else []


def _configure(config: Distribute, kind: str) -> None:
    if kind == "CPU":
        tf.config.set_visible_devices([], "GPU")
    physical = tf.config.get_visible_devices(kind)
    if config.virtual_devices and config.virtual_devices > 1:
        tf.config.set_visible_devices(physical[0], kind)
        part = tf.config.LogicalDeviceConfiguration(VIRTUAL_GPU_MEGABYTES if kind == "GPU" else None)
        tf.config.set_logical_device_configuration(physical[0], [part] * config.virtual_devices)
    elif kind == "GPU" and not any(map(tf.config.get_logical_device_configuration, physical)):
        for gpu in physical:
            tf.config.experimental.set_memory_growth(gpu, True)


def _names(config: Distribute, kind: str) -> list[str]:
    present = [f"{kind}:{index}" for index, _ in enumerate(tf.config.list_logical_devices(kind))]
    if len(present) < (config.virtual_devices or 1):
        raise BadInput(
            f"distribute.virtual_devices={config.virtual_devices} comes too late: TensorFlow has started with "
            f"{len(present)}. Call trainer.start(overrides) before you build the model."
        )
    listed = [f"{kind}:{name}" if name.isdigit() else name.upper().lstrip("/") for name in config.devices or []]
    for name in listed:
        if name not in present:
            raise BadInput(f"distribute.devices: there is no {name}. {suggest(name, present)}")
    return list(dict.fromkeys(listed)) or present[: config.virtual_devices]


def _mirrored(names: list[str], kind: str, config: Distribute) -> Any:
    method = config.all_reduce
    virtual = kind == "CPU" or len(tf.config.get_visible_devices("GPU")) < len(names)
    if method in ("nccl", "hierarchical_copy") and virtual:
        raise BadInput(f"distribute.all_reduce={method} needs a real GPU per replica. Use ring or one_device.")
    if method == "auto":
        # Virtual devices share their memory, so a plain sum beats passing chunks round a ring.
        method = "one_device" if virtual else "collective"
    with private.own_collective_group(len(_selected) + 1):
        return tf.distribute.MirroredStrategy(names, CROSS_DEVICE_OPS[method]() if method in CROSS_DEVICE_OPS else None)


def _options(config: Distribute) -> Any:
    ways = tf.distribute.experimental.CommunicationImplementation
    on_gpus = bool(tf.config.get_visible_devices("GPU")) and not config.virtual_devices
    way = ways.NCCL if config.all_reduce == "nccl" or (config.all_reduce == "auto" and on_gpus) else ways.RING
    # A worker waits in a collective while another compiles or saves, so this is generous. A worker that has died is
    # noticed sooner, by the watchdog.
    return tf.distribute.experimental.CommunicationOptions(
        timeout_seconds=config.timeout_seconds * cluster.SILENCE_FACTOR, implementation=way
    )


def _devices_of(strategy: Any, config: Distribute) -> Devices:
    names = list(strategy.extended.worker_devices)
    workers = strategy.num_replicas_in_sync // len(names)
    worker = cluster.rank(strategy.cluster_resolver) if workers > 1 else 0
    return Devices(names, strategy, worker, workers, _options(config))


def _tpu(config: Distribute) -> Devices:
    # Given a bare name or nothing, TensorFlow's resolver would ask the cloud's metadata server.
    if config.tpu != "local" and not config.tpu.startswith("grpc://"):
        raise BadInput(f"distribute.tpu={config.tpu} must be local, or an address such as grpc://HOST:8470.")
    if config.tpu == "local" and not _has_local_tpu():
        raise BadInput("This machine has no TPU. Give distribute.tpu=grpc://HOST:8470, or use distribute=single.")
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(config.tpu, zone="unused", project="unused")
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return Devices(list((strategy := tf.distribute.TPUStrategy(resolver)).extended.worker_devices), strategy)


def _has_local_tpu() -> bool:
    return bool(tf.config.list_physical_devices("TPU")) or any(Path("/dev").glob("accel[0-9]*"))
