"""What the machine has."""

import os
import platform
import shutil
from pathlib import Path

import tensorflow as tf

NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"
GPU_REMEDY = (
    "Install this package with its cuda extra, check that nvidia-smi works, "
    "and that CUDA_VISIBLE_DEVICES does not hide it. trainer doctor shows CUDA's own warnings."
)


def has_nvidia_gpu() -> bool:
    """Asked of the system, since TensorFlow does not list a GPU that it cannot use."""
    cards = Path("/sys/bus/pci/devices").glob("*/vendor")
    return any(
        card.read_text().strip() == NVIDIA_VENDOR and card.with_name("class").read_text().startswith(DISPLAY_CLASS)
        for card in cards
    ) or (Path("/dev/dxg").exists() and shutil.which("nvidia-smi") is not None)  # WSL shows no PCI device


def _cpu_info(name: str) -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def cpu_features() -> list[str]:
    """Those that matter for training."""
    wanted = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "bf16")
    present = (_cpu_info("flags") or _cpu_info("Features")).split()
    return [feature for feature in wanted if feature in present]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _gpu_details() -> list[dict]:
    return [tf.config.experimental.get_device_details(gpu) for gpu in tf.config.get_visible_devices("GPU")]


def describe(kind: str) -> str:
    if kind == "GPU":
        return ", ".join(dict.fromkeys(gpu.get("device_name", "GPU") for gpu in _gpu_details()))
    return kind if kind != "CPU" else f"{_cpu_info('model name') or platform.machine()}, {cores()} cores"


def fast_mixed_precision(kind: str) -> str | None:
    """The mixed policy that these devices have instructions for."""
    if kind == "GPU":
        capability = min(gpu.get("compute_capability", (0, 0)) for gpu in _gpu_details())
        return "mixed_bfloat16" if capability >= (8, 0) else "mixed_float16"
    return "mixed_bfloat16" if kind == "TPU" or any("bf16" in feature for feature in cpu_features()) else None
