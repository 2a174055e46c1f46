"""`trainer doctor --full`: each built-in model under each plan and precision, against the CPU's eager result."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.config.loading import compose
from trainer.data.examples import Description
from trainer.devices import Devices, cudnn, hardware, select
from trainer.errors import first_line
from trainer.kernels import bridge
from trainer.models import assembly
from trainer.tuning.checking import tolerance

IMAGES = Description([12, 12, 3], 10, "classification", mean=127.5, variance=64.0**2)
TOKENS = Description([16], 10, "classification", vocabulary=100)
# Shallow, so that they compile quickly, and without dropout, whose masks differ between plans.
MODELS = {
    "mlp": (IMAGES, []),
    "convnet": (IMAGES, ["model.dropout=0"]),
    "resnet": (IMAGES, ["model.blocks=1", "model.filters=[16,32]"]),
    "transformer": (TOKENS, ["model.depth=1", "model.width=64"]),
    "lstm": (TOKENS, ["model.units=64"]),
}
PLANS = {
    "eager": ["compile=eager"],
    "graph": ["compile=graph"],
    "graph, kernels": ["compile=graph", "compile.kernels=true"],
    "XLA clusters": ["compile=xla", "compile.xla_reach=clusters"],
    "XLA update, rewrites": ["compile=xla", "compile.xla_reach=update", "compile.rewrites=true"],
    "XLA step": ["compile=xla", "compile.xla_reach=step"],
    "XLA block, rewrites": ["compile=xla", "compile.xla_reach=block", "compile.rewrites=true"],
}
BATCH, COMPARED_STEPS, TIMED_STEPS, TIMED_EAGER_STEPS = 32, 3, 24, 2


@dataclass
class Result:
    """Of one plan in one precision."""

    step_ms: float | None = None
    deviation: float | None = None  # of the weights' change, relative to the reference's
    fault: str | None = None


@dataclass
class Row:
    """One plan, or `Model.fit`, on one model and one set of devices."""

    model: str
    devices: str
    plan: str
    by_precision: dict[str, Result]


def precisions(kind: str) -> list[str]:
    """Those that the hardware has instructions for."""
    fastest = hardware.fast_mixed_precision(kind)
    return list(dict.fromkeys(filter(None, ["float32", fastest, "mixed_float16" if kind == "GPU" else None])))


def prove(fit: Callable, overrides: list[str]) -> Iterator[Row]:
    """`fit` is `trainer.fit`, and `overrides` apply to every run on all devices."""
    kind = select(compose([], "fit").distribute).kind
    count = len(tf.config.list_logical_devices(kind))
    several = [["distribute=mirrored", *overrides]] if count > 1 else []
    has_kernels = kind == "CPU" and not bridge.obstacle()
    for name in MODELS:
        workload = Workload(name, fit)
        for group in ([], *several):
            devices = select(compose(group, "fit").distribute)
            label = f"{devices.replicas} x {kind}"
            reference = workload.reference(devices.replicas)
            by_precision = {one: _attempt(workload.under_keras, devices, one) for one in precisions(kind)}
            yield Row(name, label, "Model.fit", by_precision)
            for plan, pins in PLANS.items():
                if not (group and "block" in plan) and ("kernels" not in plan or has_kernels):
                    results = {one: _attempt(workload.under, [*group, *pins], one, reference) for one in by_precision}
                    for precision, result in results.items():
                        if not result.fault and not (result.deviation or 0) <= tolerance(precision, kind):
                            result.fault = f"Its weights differ from the CPU's by {result.deviation:.1e}."
                    yield Row(name, label, plan, results)


def _attempt(run: Callable[..., Result], *arguments: object) -> Result:
    try:
        return run(*arguments)
    # A broken installation can raise anything, and the other runs must still take place.
    except Exception as error:
        return Result(fault=first_line(error))


class Workload:
    """One model, always with the same first weights, and random data for it."""

    def __init__(self, name: str, fit: Callable) -> None:
        self._description, sizes = MODELS[name]
        self._config, self._fit = compose([f"model={name}", *sizes]), fit
        random, tokens = np.random.default_rng(0), self._description.vocabulary
        shape: Any = [3 * BATCH * TIMED_STEPS, *self._description.input_shape]
        x = random.integers(tokens or 256, size=shape, dtype="int32" if tokens else "uint8")
        self._data = {
            "x": x,
            "y": random.integers(10, size=len(x)),
            "batch_size": BATCH,
            "shuffle": False,
            "verbose": 0,
        }

    def _model(self) -> keras.Model:
        keras.utils.set_random_seed(0)
        model = assembly.build(self._config, self._description)
        # Adam would blow the rounding of a tiny gradient up to a whole step.
        model.compile(keras.optimizers.SGD(0.01, 0.9), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    def _change(self, model: keras.Model, overrides: list[str]) -> np.ndarray:
        def weights() -> np.ndarray:
            return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])

        before = weights()
        self._fit(model, **self._data, steps_per_epoch=COMPARED_STEPS, overrides=overrides)
        return weights() - before

    def reference(self, replicas: int) -> np.ndarray:
        """On as many replicas, since each has batch statistics of its own."""
        cpus = ",".join(f"CPU:{index}" for index in range(replicas))
        mirrored = ["distribute=mirrored", f"distribute.devices=[{cpus}]"] if replicas > 1 else []
        with tf.device("CPU:0"):
            return self._change(self._model(), ["compile=eager", "distribute.device=cpu", *mirrored])

    def _step_ms(self, fit: Callable, model: keras.Model, steps: int, **more: object) -> float:
        """Of the second of two short epochs, in which nothing compiles and Keras opens no iterator."""
        marks: list[float] = []

        def mark(*_: object) -> None:
            marks.append(time.perf_counter())

        clock = keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
        fit(model, **self._data, epochs=2, steps_per_epoch=steps, callbacks=[clock], **more)
        return (marks[3] - marks[2]) / steps * 1e3

    def under(self, overrides: list[str], precision: str, reference: np.ndarray) -> Result:
        model, overrides = self._model(), [*overrides, f"compile.precision={precision}"]
        change = self._change(model, overrides)
        steps = TIMED_EAGER_STEPS if "compile=eager" in overrides else TIMED_STEPS
        step_ms = self._step_ms(self._fit, model, steps, overrides=overrides)
        return Result(step_ms, float(np.linalg.norm(change - reference) / np.linalg.norm(reference)))

    def under_keras(self, devices: Devices, precision: str) -> Result:
        """With Keras's default flags."""
        before = keras.config.dtype_policy()
        keras.config.set_dtype_policy(precision)
        try:
            with devices.strategy.scope() if devices.strategy else nullcontext():
                model = self._model()
        finally:
            keras.config.set_dtype_policy(before)
        with cudnn.where_it_runs(model, devices.names[0]):
            return Result(self._step_ms(keras.Model.fit, model, TIMED_STEPS))
