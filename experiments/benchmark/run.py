"""Times `trainer.fit` beside its peers. Each contender has a process; they take turns; the best epoch counts."""

import argparse
import contextlib
import json
import multiprocessing
import os
import resource
import sys
import time
from pathlib import Path
from statistics import fmean, geometric_mean

from models import WORKLOADS

PLANNED_EPOCHS = 100_000  # the run is stopped long before
SLOW_SECONDS = 8  # a peer whose epoch takes longer gets no more turns
FLAGS = {
    "fit": {},
    "fit-steps": {"steps_per_execution": 32},
    "fit-xla": {"steps_per_execution": 32, "jit_compile": True},
}
JAX_FLAGS = {"jax": {}, "jax-steps": {"steps_per_execution": 32}}
PEERS = [*JAX_FLAGS, "torch", "torch-compile"]
RATIOS = ("default fit", "its best flags", "the best peer")


def contend(pipe, name: str, contender: str, mixed: bool, options: argparse.Namespace) -> None:
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", KERAS_BACKEND="jax" if contender in JAX_FLAGS else "tensorflow")
    if not options.verbose:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    def report(began: float, loss: float) -> None:
        pipe.send((time.perf_counter() - began, loss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))

    if not contender.startswith("torch"):
        train_keras(pipe, report, name, contender, mixed, options)
    import pytorch

    losses = pytorch.epochs(WORKLOADS[name], mixed, compiled=contender == "torch-compile")
    while True:
        report(time.perf_counter(), next(losses))
        pipe.recv()


def train_keras(pipe, report, name: str, contender: str, mixed: bool, options: argparse.Namespace) -> None:
    import keras
    import tensorflow as tf

    import trainer

    workload, scope = WORKLOADS[name], contextlib.nullcontext()
    if options.replicas > 1:
        halves = [tf.config.LogicalDeviceConfiguration()] * options.replicas
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
        scope = tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(options.replicas)]).scope()
    if mixed and contender != "trainer":
        keras.config.set_dtype_policy("mixed_bfloat16")
    flags = dict((FLAGS | JAX_FLAGS).get(contender, {}))
    if "steps_per_execution" in flags:
        flags["steps_per_execution"] = min(flags["steps_per_execution"], workload.steps)
    with scope:
        model = workload.compiled(**flags)

    class Turns(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.began = time.perf_counter()

        def on_epoch_end(self, epoch, logs=None):
            report(self.began, float(logs["loss"]))
            if contender == "trainer":
                pipe.recv()

    data, arguments = workload.data(), {"batch_size": workload.batch_size, "verbose": 0, "callbacks": [Turns()]}
    if contender == "trainer":
        overrides = [*["compile.precision=auto"] * mixed, *options.override]
        trainer.fit(model, *data, epochs=PLANNED_EPOCHS, **arguments, overrides=overrides)
    # A call per epoch, since an iterator that Keras keeps over a pause can stall the next epoch.
    while True:
        model.fit(*data, **arguments)
        pipe.recv()


def race(name: str, options: argparse.Namespace) -> dict[str, dict]:
    context, entrants = multiprocessing.get_context("spawn"), {}
    for contender in options.contenders + PEERS * options.peers:
        # XLA's convolutions on a CPU are 9 to 45 times slower inside a loop, so plain `jax` stands for JAX there.
        if contender == "jax-steps" and WORKLOADS[name].convolutional and contender not in options.contenders:
            continue
        for mixed in (False, True)[: 1 if options.float32_only else 2]:
            ours, theirs = context.Pipe()
            process = context.Process(target=contend, args=(theirs, name, contender, mixed, options), daemon=True)
            process.start()
            theirs.close()
            try:
                entrants[f"{contender}/{'mixed' if mixed else 'float32'}"] = (process, ours, [ours.recv()])
            except EOFError:
                print(f"{name}: {contender} failed; --verbose shows why", file=sys.stderr)
    for key, (_, pipe, _epochs) in entrants.items():
        until = time.perf_counter() + options.warm_up * key.startswith("trainer")
        while time.perf_counter() < until:
            pipe.send(None)
            pipe.recv()
    for _ in range(options.rounds):
        for key, (_, pipe, epochs) in entrants.items():
            # One epoch of ours may be slow because the tuner tries a plan in it.
            if len(epochs) == 1 or epochs[-1][0] < SLOW_SECONDS or key.startswith("trainer"):
                pipe.send(None)
                epochs.append(pipe.recv())
    results = {}
    for key, (process, _, epochs) in entrants.items():
        process.kill()
        seconds, losses, memory = zip(*epochs, strict=True)
        step_ms = min(seconds[1:]) / WORKLOADS[name].steps * 1e3
        results[key] = {"step_ms": step_ms, "mean_loss": fmean(losses), "peak_mb": max(memory)}
        print(f"{name:18} {key:18} {step_ms:9.3f} ms  loss {fmean(losses):.3f}  {max(memory):6.0f} MB", flush=True)
    return results


def speedups(results: dict[str, dict], precision: str) -> tuple[float, ...]:
    """In the order of `RATIOS`. In the mixed class a peer may also stay in float32."""
    times = {key: result["step_ms"] for key, result in results.items() if key.endswith(("float32", precision))}
    ours, flags = times[f"trainer/{precision}"], min(ms for key, ms in times.items() if key.startswith("fit"))
    peers = [ms for key, ms in times.items() if key.split("/")[0] in PEERS]
    return times["fit/float32"] / ours, flags / ours, *([min(flags, *peers) / ours] if peers else [])


def chart(ratios: dict[str, dict[str, tuple[float, ...]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 0.9 + 0.65 * len(ratios["float32"])), layout="constrained")
    for axes, (precision, rows) in zip(
        figure.subplots(1, len(ratios), squeeze=False, sharex=True)[0], ratios.items(), strict=True
    ):
        for column, values in enumerate(zip(*rows.values(), strict=True)):
            places = [row + 0.28 * (column - 1) for row in range(len(rows))]
            axes.bar_label(axes.barh(places, values, 0.28, label=f"over {RATIOS[column]}"), fmt="%.2fx")
        axes.set(yticks=range(len(rows)), yticklabels=list(rows), title=f"Speed-up, {precision}")
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.invert_yaxis()
        axes.margins(x=0.16)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["core"], help="workloads, or the suites core, other and large")
    parser.add_argument("--contenders", nargs="+", default=[*FLAGS, "trainer"])
    parser.add_argument("--peers", action="store_true", help="add PyTorch and Keras on JAX, which must be installed")
    parser.add_argument("--float32-only", action="store_true")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--warm-up", type=float, default=150, help="seconds that trainer.fit trains, and tunes, first")
    parser.add_argument("--replicas", type=int, default=1, help="mirror over virtual CPU devices")
    parser.add_argument("--override", action="append", default=[], help="for trainer.fit; may repeat")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    names = [name for name, workload in WORKLOADS.items() if {name, workload.suite} & set(options.names)]
    results = {name: race(name, options) for name in names}
    if not {"fit", "trainer"} <= set(options.contenders):
        return
    ratios = {}
    for precision in ("float32", "mixed")[: 1 if options.float32_only else 2]:
        rows = {name: speedups(results[name], precision) for name in names}
        ratios[precision] = rows | {"geometric mean": tuple(map(geometric_mean, zip(*rows.values(), strict=True)))}
        for name, row in ratios[precision].items():
            print(f"{precision:8} {name:18}", *(f"{x:5.2f}x {over} " for x, over in zip(row, RATIOS, strict=False)))
    if options.json:
        options.json.write_text(json.dumps({"results": results, "speedups": ratios}, indent=1))
    if options.chart:
        chart(ratios, options.chart)


if __name__ == "__main__":
    main()
