"""Whole calls that are planned for 1000 epochs and stopped early, with a cold cache, beside `Model.fit`.

Neither contender knows when it will be stopped, so one run gives the time up to each of the stops.
"""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from models import WORKLOADS, Dcgan

PLANNED_EPOCHS = 1000
MODELS = {name: one for name, one in WORKLOADS.items() if one.suite != "large"} | {"dcgan": Dcgan()}


def timed(name: str, contender: str, stops: list[int], overrides: list[str], at_once: bool) -> dict:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    import keras

    import trainer

    if at_once:
        from trainer.tuning import standings

        standings.BUDGET_SHARE = 1e6
    workload, ends, peaks = (MODELS | WORKLOADS)[name], [], []
    model, data = workload.compiled(), workload.data()

    class Stop(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            ends.append(time.perf_counter() - began)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
            self.model.stop_training = len(ends) == max(stops)

    arguments = {"batch_size": workload.batch_size, "epochs": PLANNED_EPOCHS, "verbose": 0, "callbacks": [Stop()]}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        began = time.perf_counter()
        if contender == "fit":
            model.fit(*data, **arguments)
        else:
            trainer.fit(model, *data, **arguments, overrides=overrides)
        ending = time.perf_counter() - began - ends[-1]
    epochs = [later - earlier for earlier, later in zip([0, *ends], ends, strict=False)]
    found = {
        "seconds": [ends[stop - 1] + ending for stop in stops],
        "step_ms": min(epochs[-5:]) / workload.steps * 1e3,
        "peak_mb": [peaks[0], peaks[-1]],  # after one epoch, and at the end
        "settled_after": None,
    }
    if contender == "trainer":
        [kept] = vars(model)["_trainer_session"].standings.values()
        trials = [(str(one.plan), one.compile_seconds, one.step_ms, one.outcome) for one in kept.judged()]
        found |= {"plan": str(kept.leader.plan), "tuning": kept.spent, "trials": trials}
        found["trial_peaks_mb"] = [peak / 2**20 for peak in kept.peaks]  # before any trial, and after each
        found["settled_after"] = next(end for end, one in zip(ends, epochs, strict=True) if one < 1.15 * min(epochs))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--stops", type=int, nargs="+", default=[1, 10, 100])
    parser.add_argument("--contenders", nargs="+", default=["fit", "trainer"])
    parser.add_argument("--override", action="append", default=[], help="for trainer.fit; may repeat")
    parser.add_argument("--at-once", action="store_true", help="lift the tuner's budget, to see its peak memory soon")
    options = parser.parse_args()
    for name in options.names:
        for contender in options.contenders:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found = pool.submit(timed, name, contender, options.stops, options.override, options.at_once).result()
            rounded = json.loads(json.dumps(found), parse_float=lambda text: round(float(text), 2))
            print(f"{name:18} {contender:8} {rounded}", flush=True)


if __name__ == "__main__":
    main()
