"""What was asked for and what really ran, as `summary.json` holds it."""

import importlib.metadata
import sys
from dataclasses import asdict

import keras
import tensorflow as tf

from trainer.aliases import Json, Record
from trainer.compilation import precision
from trainer.config.schema import Config
from trainer.devices import Devices, hardware, memory
from trainer.engine.observers import Snapshot
from trainer.internals import tf_private


def versions() -> dict[str, str]:
    return {
        "python": sys.version.split()[0],
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        **{name: importlib.metadata.version(name) for name in ("hydra-core", "tensorboard", "xprof")},
    }


def peak_host_mb() -> float:
    return memory.peak() / 2**20


def peak_device_mb(devices: Devices) -> dict[str, float]:
    """TensorFlow reports memory for accelerators only."""
    local = zip(devices.labels[devices.first_replica :], devices.names, strict=False)
    if devices.kind == "CPU":
        return {}
    return {label: tf.config.experimental.get_memory_info(name)["peak"] / 2**20 for label, name in local}


def learning_rate(run: Snapshot) -> float:
    """Of the next update. Under the user's own strategy it is a mirrored variable, which `float` does not take."""
    return float(keras.ops.convert_to_numpy(getattr(run.optimizer, "learning_rate", 0.0)))


def effective(run: Snapshot) -> Record:
    plan = run.plan
    on_gpu = run.devices.kind == "GPU"
    return {
        "run_eagerly": plan.run_eagerly,
        "jit_compile": plan.jit_compile,
        "xla_reach": plan.xla_reach,
        "steps_per_execution": plan.steps_per_execution,
        "longest_block": run.timing.longest_block,
        "precision": str(plan.precision or precision.own_precision(run.model)),
        "rewrites": list(run.rewrites),
        "kernels": list(run.kernels),
        **vars(run.savings),
        "dropped": list(run.dropped),
        "grappler": dict(plan.grappler),
        "tf32": on_gpu and tf.config.experimental.tensor_float_32_execution_enabled(),
        "cudnn_rnn": run.uses_cudnn,
        "loss_scaling": run.scales_loss,
        "deterministic": tf_private.determinism_enabled(),
        "device_type": run.devices.kind,
        "strategy": type(run.devices.strategy).__name__ if run.devices.strategy else None,
        "replicas": run.devices.replicas,
        "batch_size": run.batch_size,
        "accumulation_steps": run.accumulation,
    }


def summarise(config: Config, run: Snapshot, status: str, **more: Json) -> Record:
    timing = run.timing
    steps = max(timing.steps, 1)
    return {
        "status": status,
        "steps": run.progress.step,
        "epochs": run.progress.epoch,
        "skipped_updates": run.gauges().skipped_updates,
        "metrics": run.progress.logs,
        "step_ms": {"median": timing.percentile(50), "p95": timing.percentile(95)},
        "within_step_ms": {name: seconds / steps * 1e3 for name, seconds in timing.laps.items()},
        "examples_per_second": timing.examples_per_second,
        "compile_seconds": run.compile_seconds,
        "traces": run.traces,
        "peak_memory_mb": {"host": peak_host_mb(), **peak_device_mb(run.devices)},
        "devices": run.devices.labels,
        "hardware": hardware.describe(run.devices.kind),
        "versions": versions(),
        "requested": asdict(config.compile) | {"device": config.distribute.device},
        "effective": effective(run),
        **more,
    }
