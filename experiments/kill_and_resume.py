"""Kills runs with SIGKILL at seeded random moments, and checks that each resumes to the uninterrupted run's weights.

A run saves every other step and so spends most of its time saving, which is where most kills land.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import h5py
import numpy as np
import psutil

PLANS = {
    "graph": ["compile=graph"],
    "xla": ["compile=xla"],
    "mirrored": ["compile=xla", "distribute=mirrored", "distribute.virtual_devices=2"],
    "workers": ["compile=graph", "distribute=multi_worker", "distribute.local_workers=2"],
}
CASES = [f"{plan}-{source}" for plan in PLANS for source in ("arrays", "stream")]
COMMON = [
    *("model=custom", "model._target_=kill_and_resume.model", "data=custom", "schedule=cosine", "deterministic=true"),
    *("train.batch_size=16", "train.accumulation_steps=2", "train.epochs=30", "checkpoint.every_steps=2"),
]
LONGEST_WAIT = 0.25  # seconds, from a life's first new checkpoint to its kill


def model(input_shape: tuple, outputs: int):
    import keras

    stack = [keras.layers.Dense(32), keras.layers.BatchNormalization(), keras.layers.ReLU(), keras.layers.Dropout(0.3)]
    return keras.Sequential([keras.Input(input_shape), *stack, keras.layers.Dense(outputs)])


def arrays() -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).normal(size=(333, 8)).astype("float32")
    return x, x[:, :3].argmax(1)


def stream(batch_size: int):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(arrays()).shuffle(333).batch(batch_size)


def start(case: str, folder: Path) -> subprocess.Popen:
    plan, source = case.split("-")
    overrides = [*COMMON, *PLANS[plan], f"data._target_=kill_and_resume.{source}", f"run_dir={folder}"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.Popen([sys.executable, "-m", "trainer", *overrides], stdout=subprocess.DEVNULL, env=environment)


def last_step(folder: Path) -> int:
    return max((int(path.name[5:].rstrip("+")) for path in folder.glob("checkpoints/step-*")), default=0)


def weights(folder: Path) -> bytes:
    found = []
    with zipfile.ZipFile(folder / "model.keras") as archive, h5py.File(archive.open("model.weights.h5")) as file:
        file.visititems(lambda _, item: found.append(item[()].tobytes()) if isinstance(item, h5py.Dataset) else None)
    return b"".join(found)


def kill(process: subprocess.Popen) -> None:
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def run_case(case: str, kills: int, chance: random.Random, scratch: Path) -> bool:
    whole, folder = scratch / f"{case}-whole", scratch / case
    if start(case, whole).wait():
        raise SystemExit(f"{case}: the uninterrupted run failed")
    steps, mid_save, resumed_right = [], 0, True
    for life in range(kills + 1):
        saved, process = last_step(folder), start(case, folder)
        if life < kills:
            while last_step(folder) == saved and process.poll() is None:
                time.sleep(0.005)
            time.sleep(chance.uniform(0, LONGEST_WAIT))
            if process.poll() is not None:
                raise SystemExit(f"{case}: the run ended before kill {life + 1}")
            kill(process)
            steps.append(last_step(folder))
            mid_save += (folder / "checkpoints/.draft").exists()
        process.wait()
        resumed_right &= json.loads((folder / "summary.json").read_text())["resumed_from_step"] == saved
    same = process.returncode == 0 and resumed_right and weights(folder) == weights(whole)
    print(
        f"{case:16} resumed from {steps}, {mid_save} killed mid-save: {'same bits' if same else 'DIFFERENT'}",
        flush=True,
    )
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="in all, shared among the cases")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, count = random.Random(options.seed), len(options.cases)
    with tempfile.TemporaryDirectory() as scratch:
        shares = [len(range(number, options.kills, count)) for number in range(count)]
        results = [run_case(*pair, chance, Path(scratch)) for pair in zip(options.cases, shares, strict=True)]
    print(f"{options.kills} kills, {results.count(False)} mismatches")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
