"""What was asked for and what really ran, as `summary.json` holds it."""

import importlib.metadata
import resource
import sys
from dataclasses import asdict
from typing import Any

import keras
import tensorflow as tf

from trainer import private
from trainer.compilation import precision
from trainer.config.schema import Config
from trainer.devices import hardware
from trainer.engine.loop import Loop


def versions() -> dict[str, str]:
    return {
        "python": sys.version.split()[0],
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        **{name: importlib.metadata.version(name) for name in ("hydra-core", "tensorboard", "xprof")},
    }


def peak_host_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def peak_device_mb(loop: Loop) -> dict[str, float]:
    """TensorFlow reports memory for accelerators only."""
    devices = loop.session.devices
    local = zip(devices.labels[devices.first_replica :], devices.names, strict=False)
    if devices.kind == "CPU":
        return {}
    return {label: tf.config.experimental.get_memory_info(name)["peak"] / 2**20 for label, name in local}


def effective(loop: Loop) -> dict[str, Any]:
    plan, session = loop.plan, loop.session
    on_gpu = session.devices.kind == "GPU"
    return {
        "run_eagerly": plan.run_eagerly,
        "jit_compile": plan.jit_compile,
        "xla_reach": plan.xla_reach,
        "steps_per_execution": plan.steps_per_execution,
        "longest_block": loop.timing.longest_block,
        "precision": plan.precision or precision.own_precision(loop.model),
        "rewrites": list(plan.rewrites),
        "grappler": dict(plan.grappler),
        "tf32": on_gpu and tf.config.experimental.tensor_float_32_execution_enabled(),
        "cudnn_rnn": loop.program.compiler.uses_cudnn,
        "loss_scaling": loop.program.step.update.scaled,
        "deterministic": private.determinism_enabled(),
        "device_type": session.devices.kind,
        "strategy": type(session.devices.strategy).__name__ if session.devices.strategy else None,
        "replicas": session.devices.replicas,
        "batch_size": loop.feed.batch_rows,
        "accumulation_steps": session.accumulation,
    }


def summarise(config: Config, loop: Loop, status: str, **more: Any) -> dict[str, Any]:
    timing, session = loop.timing, loop.session
    steps = max(timing.steps, 1)
    return {
        "status": status,
        "steps": loop.progress.step,
        "epochs": loop.progress.epoch,
        "skipped_updates": int(loop.replicas.read(session.state.skipped).numpy()),
        "metrics": loop.progress.logs,
        "step_ms": {"median": timing.percentile(50), "p95": timing.percentile(95)},
        "within_step_ms": {name: seconds / steps * 1e3 for name, seconds in timing.laps.items()},
        "examples_per_second": timing.examples_per_second,
        "compile_seconds": timing.compile_seconds + loop.program.compile_seconds,
        "traces": loop.program.traces,
        "peak_memory_mb": {"host": peak_host_mb(), **peak_device_mb(loop)},
        "devices": session.devices.labels,
        "hardware": hardware.describe(session.devices.kind),
        "versions": versions(),
        "requested": asdict(config.compile) | {"device": config.distribute.device},
        "effective": effective(loop),
        **more,
    }
