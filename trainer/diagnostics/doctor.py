"""The checks of `trainer doctor`. Each returns what it found, or raises."""

import functools
import importlib.metadata
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from trainer.config.schema import Distribute
from trainer.devices import hardware, select, setup
from trainer.errors import TrainerError
from trainer.reports import summary

REINSTALL = "Reinstall this package in a fresh environment."
XLA_REMEDY = "Use compile=graph meanwhile. On a GPU, install the cuda extra, which brings ptxas and libdevice."
TOLERANCE = 5e-3  # allows for TF32


def checks(all_reduce: str) -> Iterator[tuple[str, Callable[[], str], str]]:
    yield "versions", lambda: ", ".join(f"{name} {version}" for name, version in summary.versions().items()), REINSTALL
    yield "CPU", _cpu, ""
    yield "GPU", _gpus, hardware.GPU_REMEDY
    gpus = [f"GPU:{index}" for index, _ in enumerate(tf.config.list_logical_devices("GPU"))]
    for device in ["CPU:0", *gpus]:
        yield f"XLA step on {device}", functools.partial(_xla_step, device), XLA_REMEDY
    group = gpus if len(gpus) > 1 else ["CPU:0", "CPU:1"]
    yield (
        "all-reduce",
        functools.partial(_all_reduce, group, all_reduce),
        "Try distribute.all_reduce=one_device; see NCCL_DEBUG=INFO.",
    )
    remedy = "Install xprof beside tensorboard. On a GPU, let your user read its performance counters, for CUPTI."
    yield "profiler", functools.partial(_profiler, gpus or ["CPU:0"]), remedy


def _cpu() -> str:
    bfloat16 = "fast" if hardware.fast_mixed_precision("CPU") else "slow, so compile.precision=auto keeps float32"
    return f"{hardware.describe('CPU')}; {' '.join(hardware.cpu_features())}; bfloat16 is {bfloat16}"


def _gpus() -> str:
    if count := len(tf.config.list_logical_devices("GPU")):
        return f"{count} x {hardware.describe('GPU')}; its mixed precision is {hardware.fast_mixed_precision('GPU')}"
    if hardware.has_nvidia_gpu():
        raise TrainerError("This machine has an NVIDIA GPU that TensorFlow cannot use.")
    return "none in this machine"


def _trained_weights(device: str, jit_compile: bool) -> np.ndarray:
    random = np.random.default_rng(0)
    with tf.device(device):
        layers = [keras.layers.Conv2D(8, 3, activation="tanh"), keras.layers.Flatten(), keras.layers.Dense(4)]
        model = keras.Sequential([keras.Input((8, 8, 3)), *layers])
        model.set_weights([random.normal(0, 0.1, weight.shape) for weight in model.weights])

        @tf.function(jit_compile=jit_compile, autograph=False)
        def step(x: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x) - 1))
            for weight, gradient in zip(model.weights, tape.gradient(loss, model.weights), strict=True):
                weight.assign_sub(0.1 * gradient)

        step(tf.constant(random.normal(size=(16, 8, 8, 3)), tf.float32))
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def _xla_step(device: str) -> str:
    difference = np.abs(_trained_weights(device, True) - _trained_weights("CPU:0", False)).max()
    if not difference <= TOLERANCE:
        raise TrainerError(f"Its weights differ from the CPU's by {difference:.1e}.")
    return f"its weights are within {difference:.0e} of the CPU's without XLA"


def _all_reduce(names: list[str], way: str) -> str:
    way = "ring" if way == "auto" and names[0].startswith("CPU") else way
    devices = select(Distribute("mirrored", devices=names, all_reduce=way))
    if not setup.sums_right(devices):
        raise TrainerError("The sum is wrong.")
    return f"the sum over {', '.join(names)} is right"


def _profiler(names: list[str]) -> str:
    from trainer.diagnostics import profiles

    plugins = importlib.metadata.entry_points(group="tensorboard_plugins")
    if not (found := [plugin for plugin in plugins if "profile" in plugin.name]):
        raise TrainerError("TensorBoard has no profile plugin.")
    found[0].load()
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            for name in names:
                with tf.device(name):
                    tf.function(lambda x: x @ x, autograph=False)(tf.ones([256, 256])).numpy()
        silent = profiles.read(next(Path(folder).rglob("*.xplane.pb")), 1, names, set())["silent_devices"]
    if silent:
        raise TrainerError(f"{', '.join(silent)} left no events in a profile.")
    return f"the plugin loads, and a profile has events from {', '.join(names)}"
