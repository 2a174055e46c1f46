"""From the `distribute` config to devices and a strategy."""

from collections import Counter

import keras
import tensorflow as tf

from trainer.config.schema import Distribute
from trainer.devices import cluster, hardware
from trainer.devices.group import Devices, on_host, short_name
from trainer.errors import BadInput, suggest
from trainer.internals import keras_private, tf_private

# Split GPUs need a stated size, and TensorFlow cannot tell a GPU's memory without taking it.
VIRTUAL_GPU_MEGABYTES = 1024
CROSS_DEVICE_OPS = {
    "nccl": tf.distribute.NcclAllReduce,
    "hierarchical_copy": tf.distribute.HierarchicalCopyAllReduce,
    "one_device": tf.distribute.ReductionToOneDevice,
}
EVEN_ONLY = "hierarchical_copy pairs two halves, so it needs an even number of GPUs. Use nccl or ring."
TPU_REMEDY = "TensorFlow's usual wheel has no TPU runtime: on a TPU machine, install tensorflow-tpu in its place."
# Strategies outlive a run: a cluster is joined once per process, and a kept trace belongs to its strategy.
_selected: dict[str, Devices] = {}


def select(config: Distribute, model: keras.Model | None = None) -> Devices:
    """A model that was built under a strategy, or put on a device, settles the choice unless the config names one."""
    if model is not None and (strategy := keras_private.strategy_of(model)) is not None:
        return _of_users_strategy(strategy, config)
    key = "cluster" if config.strategy == "multi_worker" else repr(config)
    if key not in _selected:
        _selected[key] = _tpu(config) if config.strategy == "tpu" else _select(config)
    devices = _selected[key]
    if model is None or devices.strategy is not None or (home := _home_of(model)) == devices.names[0]:
        return devices
    elsewhere = Devices([home])
    return elsewhere if config.device == "auto" or elsewhere.kind == devices.kind else devices


def _home_of(model: keras.Model) -> str:
    """The device with most of its weights, a GPU before any CPU. Without weights, where new ones would go."""
    sizes: Counter[str] = Counter()
    for variable in [weight.value for weight in model.weights] or [tf.Variable(0.0)]:
        sizes[short_name(variable.device)] += variable.shape.num_elements()
    return max(sizes, key=lambda name: (not name.startswith("CPU"), sizes[name]))


def _of_users_strategy(strategy: tf.distribute.Strategy, config: Distribute) -> Devices:
    devices = _devices_of(strategy, config)
    if devices.kind == "GPU" and devices.workers == 1 and devices.replicas % 2 and not sums_right(devices):
        raise BadInput(f"The model's strategy loses a replica's gradient. {EVEN_ONLY}")
    return devices


def sums_right(devices: Devices) -> bool:
    values = [tf.fill([1024], index + 1.0) for index in range(devices.replicas)]
    with tf_private.outside_strategy_scope():
        totals = tf.function(devices.all_reduce, autograph=False)(values)
    return all((total.numpy() == devices.replicas * (devices.replicas + 1) / 2).all() for total in totals)


def _select(config: Distribute) -> Devices:
    kind, notes = _kind(config)
    if not tf_private.tensorflow_started():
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
        devices = _mirrored(names, kind, config) if several else Devices(names[:1])
    devices.notes += notes
    return devices


def _kind(config: Distribute) -> tuple[str, list[str]]:
    if config.device == "cpu" or all("CPU" in name.upper() for name in config.devices or [""]):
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


def _mirrored(names: list[str], kind: str, config: Distribute) -> Devices:
    method = config.all_reduce
    virtual = kind == "CPU" or len(tf.config.get_visible_devices("GPU")) < len(names)
    if method in ("nccl", "hierarchical_copy") and virtual:
        raise BadInput(f"distribute.all_reduce={method} needs a real GPU per replica. Use ring or one_device.")
    if method == "hierarchical_copy" and len(names) % 2:
        raise BadInput(f"distribute.all_reduce={EVEN_ONLY}")
    if method == "auto":
        # Virtual devices share their memory, so a plain sum beats passing chunks round a ring.
        method = "one_device" if virtual else "collective"
    with tf_private.own_collective_group(len(_selected) + 1):
        cross_device_ops = CROSS_DEVICE_OPS[method]() if method in CROSS_DEVICE_OPS else None
        strategy = tf.distribute.MirroredStrategy(names, cross_device_ops)
    return _devices_of(strategy, config, collective=cross_device_ops is None)


def _options(config: Distribute) -> tf.distribute.experimental.CommunicationOptions:
    ways = tf.distribute.experimental.CommunicationImplementation
    on_gpus = bool(tf.config.get_visible_devices("GPU")) and not config.virtual_devices
    way = ways.NCCL if config.all_reduce == "nccl" or (config.all_reduce == "auto" and on_gpus) else ways.RING
    # No timeout: hangs are the watchdog's job.
    return tf.distribute.experimental.CommunicationOptions(implementation=way)


def _devices_of(strategy: tf.distribute.Strategy, config: Distribute, collective: bool = True) -> Devices:
    names = list(strategy.extended.worker_devices)
    workers = strategy.num_replicas_in_sync // len(names)
    worker = cluster.rank(strategy.cluster_resolver) if workers > 1 else 0
    devices = Devices(names, strategy, worker, workers, _options(config), sums_by_collectives=collective)
    if workers > 1 or (len(names) > 1 and devices.kind == "GPU"):
        with tf_private.outside_strategy_scope(), on_host():
            devices.collectives = tf.Variable([0, 0], dtype=tf.int64, trainable=False)
    return devices


def _tpu(config: Distribute) -> Devices:
    # Given a bare name or nothing, TensorFlow's resolver would ask the cloud's metadata server.
    if config.tpu != "local" and not config.tpu.startswith("grpc://"):
        raise BadInput(f"distribute.tpu={config.tpu} must be local, or an address such as grpc://HOST:8470.")
    if config.tpu == "local" and not tf.config.list_physical_devices("TPU"):
        raise BadInput(
            f"TensorFlow finds no TPU on this machine. {TPU_REMEDY} "
            "Or give distribute.tpu=grpc://HOST:8470, or use distribute=single."
        )
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(config.tpu, zone="unused", project="unused")
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return Devices(list((strategy := tf.distribute.TPUStrategy(resolver)).extended.worker_devices), strategy)
