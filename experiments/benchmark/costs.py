"""Measures what is around the step: accuracy, logging, long runs and large arrays.

Each check runs in a process and a folder of its own. Name some checks, or none for all.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from measuring import command, timed
from models import WORKLOADS

HERE = Path(__file__).resolve().parent
MLP = WORKLOADS["mlp"]
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def mlp_model(input_shape):
    return MLP.compiled()


def mlp_data():
    return MLP.data(), None


@check
def overheads():
    """Whole epochs of the mlp, in turns, by the fastest of each."""
    import keras
    import tensorflow as tf

    import trainer

    x, y = MLP.data()
    pipeline = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(1000).batch(64).prefetch(tf.data.AUTOTUNE)
    block = ["compile=xla", "compile.xla_reach=block"]
    models = {}

    def epoch_ms(name, train, data, extras=(), **arguments):
        marks = []
        clock = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: marks.append(time.perf_counter()))
        model = models.setdefault(name, MLP.compiled())
        train(model, *data, epochs=5, callbacks=[clock, *extras], **{"verbose": 0} | arguments)
        return np.diff(marks)[1:].min() * 1e3

    def everything():
        extras = [keras.callbacks.ModelCheckpoint("m.keras"), keras.callbacks.TensorBoard("board")]
        return {"batch_size": 64, "validation_data": (x[:6400], y[:6400]), "extras": extras, "verbose": 1}

    ways = {
        "trainer.fit": lambda _: (trainer.fit, (x, y), {"batch_size": 64, "overrides": block}),
        "trainer.fit with a run folder": lambda turn: (
            trainer.fit, (x, y), {"batch_size": 64, "verbose": 1, "overrides": [*block, f"run_dir=run{turn}"]}
        ),
        "Model.fit on tf.data": lambda _: (keras.Model.fit, (pipeline,), {"shuffle": False}),
        "trainer.fit on tf.data": lambda _: (trainer.fit, (pipeline,), {}),
        "Model.fit with validation and callbacks": lambda _: (keras.Model.fit, (x, y), everything()),
        "trainer.fit with validation and callbacks": lambda _: (trainer.fit, (x, y), everything()),
    }  # fmt: skip
    best = dict.fromkeys(ways, np.inf)
    with open(os.devnull, "w") as nowhere:
        shown, sys.stdout = sys.stdout, nowhere
        for turn in range(6):
            for name, way in list(ways.items())[: 6 if turn < 2 else 2]:
                train, data, arguments = way(turn)
                best[name] = min(best[name], epoch_ms(name, train, data, **arguments))
        sys.stdout = shown
    for name, ms in best.items():
        print(f"{name}: {ms:.0f} ms an epoch, {ms / MLP.steps:.3f} a step")
    own = ["model=custom", "model._target_=costs.mlp_model", "data=custom", "data._target_=costs.mlp_data"]
    command(*own, *block, "run_dir=cli")
    print(f"the command line: {json.loads(Path('cli/summary.json').read_text())['step_ms']['median']:.3f} ms a step")


@check
def growing_buffer():
    """Forty calls of one epoch, in turns, on arrays that grow by 50 rows a call. The first call counts too."""
    import keras

    import trainer

    data, trains = MLP.data(), {"Model.fit": keras.Model.fit, "trainer.fit": trainer.fit}
    models, seconds = {name: MLP.compiled() for name in trains}, dict.fromkeys(trains, 0.0)
    for rows in range(500, 2500, 50):
        for name, train in trains.items():
            seconds[name] += timed(train, models[name], *(one[:rows] for one in data), batch_size=64, verbose=0)
    print(", ".join(f"{name}: {total:.1f} s" for name, total in seconds.items()))


@check
def endurance():
    """200,000 steps with default logging and checkpoints, and resuming early and late."""
    import keras

    import trainer

    marks, model, data = [], MLP.compiled(), MLP.data()
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: marks.append((time.perf_counter(), psutil.Process().memory_info().rss / 2**20))
    )

    def train(run, steps, model, **more):
        overrides = ["compile=xla", "compile.xla_reach=block", f"train.steps={steps}", f"run_dir={run}"]
        return timed(trainer.fit, model, *data, batch_size=64, verbose=0, overrides=overrides, **more)

    seconds = train("late", 200_000, model, callbacks=[note])
    times, memory = np.diff([mark[0] for mark in marks]) / MLP.steps * 1e3, [mark[1] for mark in marks]
    print(f"memory: {memory[20]:.0f} MB after 20,000 steps, {memory[-1]:.0f} MB after 200,000")
    print(f"step: {np.median(times[10:40]):.3f} ms early, {np.median(times[-31:-1]):.3f} ms late")
    saving = json.loads(Path("late/summary.json").read_text())["checkpoint_seconds"]
    print(f"checkpoints: {saving:.3f} s of {seconds:.0f} s")
    train("early", 500, MLP.compiled())
    turns = [
        [train(run, steps + more, MLP.compiled()) for run, steps in (("early", 500), ("late", 200_000))]
        for more in (10, 20, 30)
    ]
    early, late = np.min(turns, 0)
    print(f"resuming for 10 steps: {early:.2f} s at step 500, {late:.2f} s at step 200,000")


def wear_callback():
    import keras

    def note(epoch, _):
        process = psutil.Process()
        if epoch in (0, 49, 99):
            held = f"{process.num_threads()} threads, {process.memory_info().rss / 2**20:.0f} MB"
            with open("wear", "a") as file:
                print(f"process {process.pid} after {300 * (epoch + 1):,} steps: {held}", file=file)

    return keras.callbacks.LambdaCallback(on_epoch_end=note)


def wear_data():
    """300 batches of 8 an epoch, once a fifth is held out."""
    return tuple(array[: 375 * 8] for array in MLP.data())


@check
def collectives():
    """Threads and memory over 30,000 steps, on a ring of two virtual devices and on two workers."""
    common = ["data=custom", "data._target_=costs.wear_data", "model.widths=[16]", "compile=xla"]
    common += ["train.batch_size=8", "train.epochs=100", "callbacks=[{_target_:costs.wear_callback}]"]
    ring = ["distribute=mirrored", "distribute.virtual_devices=2", "distribute.all_reduce=ring"]
    for devices in (ring, ["distribute=multi_worker", "distribute.local_workers=2"]):
        command(*common, *devices)
        print(devices[0], *sorted(Path("wear").read_text().splitlines(), key=lambda line: line.split()[1]), sep="\n")
        Path("wear").unlink()


@check
def large_arrays():
    """From the start of the process to the end of a run of one step."""
    for megabytes in (300, 3000):
        rows = megabytes * 2**20 // 4000
        np.savez("big.npz", x=np.ones((rows, 1000), "float32"), y=np.arange(rows) % 2)
        cost = command("train.steps=1", "data=npz", "data.path=big.npz")
        print(f"npz, {megabytes} MB: {cost.seconds:.1f} s, {cost.peak_mb:.0f} MB", flush=True)


@check
def accuracy():
    """Fashion-MNIST over three seeds. FASHION_MNIST names the folder of its idx files."""
    data = ["+experiment=fashion_mnist", "data=idx", f"data.path={os.environ['FASHION_MNIST']}", "compile=graph"]
    ways = {
        "as written": [],
        "rewritten": ["compile.rewrites=true"],
        "on kernels": ["compile.kernels=true"],
        "rewritten, mixed": ["compile.rewrites=true", "compile.precision=mixed_bfloat16"],
    }
    for number, (way, overrides) in enumerate(ways.items()):
        runs = [Path(f"run{number}-{seed}") for seed in range(3)]
        costs = [command(*data, *overrides, f"seed={seed}", f"run_dir={run}") for seed, run in enumerate(runs)]
        scores = [json.loads((run / "summary.json").read_text())["metrics"]["val_accuracy"] for run in runs]
        print(f"{way}: {np.round(scores, 4)}, mean {np.mean(scores):.4f}, {min(costs).seconds:.0f} s", flush=True)


def main() -> None:
    if os.environ.get("COSTS_CHECK"):
        CHECKS[os.environ.pop("COSTS_CHECK")]()
        sys.stdout.flush()
        # Keras's own iterators can sleep for a minute at exit.
        os._exit(0)
    for name in sys.argv[1:] or CHECKS:
        print(f"\n{name}: {CHECKS[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            settings = {
                "COSTS_CHECK": name,
                "PYTHONPATH": str(HERE),
                "XDG_CACHE_HOME": folder,
                "TF_CPP_MIN_LOG_LEVEL": "3",
            }
            subprocess.run([sys.executable, HERE / "costs.py"], cwd=folder, env=os.environ | settings, check=True)


if __name__ == "__main__":
    main()
