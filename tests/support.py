"""Models, data and comparisons that several test files use."""

import json
import math
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import trainer
from trainer.config.loading import compose
from trainer.data.keras_inputs import adapted
from trainer.devices import memory, select
from trainer.engine.progress import RunLength
from trainer.kernels.library import Library
from trainer.run.job import Job, prepare
from trainer.tuning.standings import Standings
from trainer.tuning.tuner import Tuner

REPOSITORY = Path(__file__).parent.parent
GRAPH, XLA, EAGER = ["compile=graph"], ["compile=xla"], ["compile=eager"]
both_modes = pytest.mark.parametrize("mode", [GRAPH, XLA], ids=["graph", "xla"])
# With the `clock` fixture, `auto` moves to XLA within a few steps, as it does in a long run.
graph_and_auto = pytest.mark.parametrize("mode", [GRAPH, []], ids=["graph", "auto"])
one_and_two_gpus = pytest.mark.parametrize("gpus", [pytest.param(n, marks=pytest.mark.gpus(n)) for n in (1, 2)])
SPARE_THREADS = 8  # TensorFlow's pools grow a little with the load, where a leak adds several threads a step


def reach(name):
    return ["compile=xla", f"compile.xla_reach={name}"]


def replicas(count):
    return ["distribute=mirrored", f"distribute.virtual_devices={count}"] if count > 1 else []


def mirrored(gpus, all_reduce="one_device"):
    """The stand-in GPU has no NCCL."""
    return ["distribute=mirrored", f"distribute.all_reduce={all_reduce}"] if gpus > 1 else []


def classes(rows=40, width=6, count=3):
    random = np.random.default_rng(0)
    return random.normal(size=(rows, width)).astype("float32"), random.integers(count, size=rows)


def classifier(*middle, optimizer=None, **compile):
    model = keras.Sequential(
        [keras.Input((6,)), layers.Dense(8, activation="tanh"), *middle, layers.Dense(3, activation="softmax")]
    )
    compile = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]} | compile
    model.compile(optimizer or keras.optimizers.Adam(0.01), **compile)
    return model


def line(optimizer, **compile):
    """y = w * x, from w = 0, under a squared error: simple enough to work out by hand."""
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(optimizer, "mse", **compile)
    return model


def slope(model):
    return model.get_weights()[0].item()


def column(*values):
    return np.array(values, "float32")[:, None]


def seeded(make, seed=0):
    keras.utils.set_random_seed(seed)
    return make()


def fit(model, *data, overrides=GRAPH, **arguments):
    return trainer.fit(model, *data, **{"verbose": 0, "shuffle": False} | arguments, overrides=overrides).history


def prepared(model, overrides=(), data=None, batch_size=8, epochs=1):
    """The config, and the model made ready as `trainer.fit` makes it."""
    config, (x, y) = compose(list(overrides), "fit"), data or classes(32)
    job = Job(model, adapted(x, y=y, batch_size=batch_size), None, RunLength(epochs))
    return config, prepare(config, job, select(config.distribute, model))


def assert_same_weights(model, other, tolerance=2e-5):
    for ours, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=10 * tolerance, atol=tolerance)


def assert_same_history(history, other, tolerance=2e-4):
    assert history.keys() == other.keys()
    for key in history:
        np.testing.assert_allclose(history[key], other[key], rtol=tolerance, atol=tolerance / 10, err_msg=key)


def with_dense_gradients(model):
    """Keras squares and clips an embedding's gradient token by token, unless it is given the gradient whole."""
    if model.optimizer is not None:
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        apply = optimizer.apply
        vars(optimizer)["apply"] = lambda grads, trainable_variables: apply(
            [one if one is None else tf.convert_to_tensor(one) for one in grads], trainable_variables
        )
    return model


def assert_like_keras(make, arguments, overrides, tolerance=2e-5):
    """`arguments` is a function, since generators and callbacks cannot be used twice."""
    ours, theirs = seeded(make), with_dense_gradients(seeded(make))
    expected = seeded(lambda: theirs.fit(**{"verbose": 0, "shuffle": False} | arguments()).history)
    assert_same_history(seeded(lambda: fit(ours, **arguments(), overrides=overrides)), expected)
    assert_same_weights(ours, theirs, tolerance)
    return ours, theirs


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def saved_weights(run):
    return np.concatenate(
        [weight.ravel() for weight in keras.saving.load_model(Path(run, "model.keras")).get_weights()]
    )


def scalars(run):
    """Tag -> [(step, value)], as TensorBoard's own reader finds them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run)).Reload()
    return {tag: [(one.step, one.value) for one in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


class Clock:
    """Stands for the tuner's clock and its step times, so that no test of a decision depends on the machine.

    An hour has passed whenever the tuner looks. A step takes what `ms` gives for its reach, times `by_plan(plan)`.
    """

    def __init__(self, monkeypatch):
        self.ms = {None: 100.0, "update": 80.0, "step": 60.0, "block": 50.0}
        self.by_plan, self.passed, self.ran = lambda plan: 1, 3600.0, []
        self.peaks = iter([])  # of the process's memory, whenever that is asked
        self.asks_until_kernels = math.inf  # are compiled
        self.kernel_share = 0.0  # of a step's time, in a plan with kernels
        observe, can_afford, is_ready = Tuner.observe, Standings.can_afford, Library.is_ready

        def kernels_are_ready(library, families, **waiting):
            self.asks_until_kernels -= not waiting
            return is_ready(library, families, **waiting) if waiting else self.asks_until_kernels < 0

        def observed(tuner, program, block, short):
            self.ran += [program.plan] * block.steps * program.step.training
            seconds = block.steps * self.ms[program.plan.xla_reach] * self.by_plan(program.plan) / 1e3
            timed = replace(block, seconds=seconds, kernel_seconds=self.kernel_share * seconds)
            observe(tuner, program, block if block.compiled else timed, short)

        monkeypatch.setattr(memory, "peak", lambda: next(self.peaks, 2**40))
        monkeypatch.setattr(Library, "is_ready", kernels_are_ready)
        monkeypatch.setattr(Tuner, "observe", observed)
        monkeypatch.setattr(Standings, "can_afford", lambda one, seconds, _: can_afford(one, seconds, self.passed))

    @property
    def reaches(self):
        """That have trained real steps."""
        return {plan.xla_reach for plan in self.ran}


def tuned(model, overrides=(), data=None, epochs=40, **arguments):
    """What the tuner has found after a run of the model."""
    fit(model, *(data or classes(32)), **{"batch_size": 8} | arguments, epochs=epochs, overrides=list(overrides))
    return list(vars(model)["_trainer_session"].standings.values())[-1]


def custom(model, data="arrays"):
    return ["model=custom", f"model._target_=user_project.{model}", "data=custom", f"data._target_=user_project.{data}"]


SHARING = [*custom("fixed", "share"), "+model.width=6", "+model.outputs=3"]


def at_epoch(epoch, **more):
    listed = "".join(f",{key}:{value}" for key, value in more.items())
    return f"callbacks=[{{_target_:user_project.AtEpoch,epoch:{epoch}{listed}}}]"


def write_idx(path, array):
    path.write_bytes(
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()
    )


def idx_folder(rows=40):
    folder, random = Path("idx"), np.random.default_rng(0)
    folder.mkdir()
    for part in ("train", "t10k"):
        write_idx(folder / f"{part}-images-idx3-ubyte", random.integers(256, size=(rows, 28, 28)))
        write_idx(folder / f"{part}-labels-idx1-ubyte", np.arange(rows) % 10)
    return ["data=idx", "data.path=idx"]
