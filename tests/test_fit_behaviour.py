"""Callbacks, a model's own train step, and what `trainer.fit` leaves behind."""

import copy
import csv
import gc
import logging
import os
import signal
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers
from support import *

from trainer.engine.program import Program

X, Y = classes()
DATA = {"x": X, "y": Y, "batch_size": 4, "validation_data": (X[:20], (Y[:20] + 1) % 3)}
CALLBACKS = {
    "early_stopping": lambda: callbacks.EarlyStopping(patience=1, restore_best_weights=True),
    "plateau": lambda: callbacks.ReduceLROnPlateau(patience=0, factor=0.5),
    "scheduler": lambda: callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.7),
}


@both_modes
@pytest.mark.parametrize("make", CALLBACKS.values(), ids=CALLBACKS)
def test_callbacks_steer_as_in_keras(make, mode):
    assert_like_keras(classifier, lambda: DATA | {"epochs": 6, "callbacks": [make()]}, mode)


@both_modes
def test_swapping_ema_weights_for_validation(mode):
    def make():
        return classifier(optimizer=keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.8))

    assert_like_keras(make, lambda: DATA | {"epochs": 2, "callbacks": [callbacks.SwapEMAWeights()]}, mode)


class Diary(callbacks.Callback):
    def __init__(self):
        self.entries = []
        for hook in (name for name in dir(callbacks.Callback) if name.startswith(("on_train", "on_test", "on_epoch"))):
            setattr(self, hook, lambda *given, hook=hook, logs=None: self.note(hook, *given, logs))

    def note(self, hook, *given):
        logs = next((one for one in given if isinstance(one, dict)), {})
        numbers = [one for one in given if isinstance(one, int)]
        self.entries.append(
            (hook, numbers, {key: pytest.approx(float(value), rel=1e-4) for key, value in logs.items()})
        )


@both_modes
def test_batch_hooks_see_every_batch_as_in_keras(mode):
    diaries = [Diary(), Diary()]
    handed = iter(diaries)
    assert_like_keras(classifier, lambda: DATA | {"epochs": 2, "callbacks": [next(handed)]}, mode)
    plain = [(hook, at, {key: value.expected for key, value in logs.items()}) for hook, at, logs in diaries[1].entries]
    assert plain == diaries[0].entries


def test_a_batch_hook_can_stop_training_and_is_named_in_the_header(capsys):
    class Third(callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            self.model.stop_training = batch == 2

    ours, _ = assert_like_keras(classifier, lambda: DATA | {"epochs": 2, "callbacks": [Third()], "verbose": 1}, GRAPH)
    assert int(ours.optimizer.iterations) == 3
    assert "Third has batch hooks" in capsys.readouterr().out


def test_keras_callbacks_at_epoch_frequency_keep_whole_blocks(monkeypatch):
    counts, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda self, reader, count: counts.append(count) or run(self, reader, count))
    model = classifier()
    kept = [callbacks.ModelCheckpoint("last.keras"), callbacks.TensorBoard("board"), callbacks.CSVLogger("log.csv")]
    history = fit(model, **DATA, epochs=3, callbacks=kept, verbose=1)
    assert max(counts) > 2
    assert_same_weights(model, keras.saving.load_model("last.keras"), 0)
    with open("log.csv") as file:
        assert [float(row["val_loss"]) for row in csv.DictReader(file)] == pytest.approx(history["val_loss"])


def test_terminate_on_nan_ends_quietly():
    history = fit(
        line("sgd"), column(1, np.nan), column(1, 1), batch_size=1, epochs=3, callbacks=[callbacks.TerminateOnNaN()]
    )
    assert np.isnan(history["loss"]).tolist() == [True]


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.maker = keras.Sequential([keras.Input((6,)), layers.Dense(6, activation="tanh")])
        self.judge = keras.Sequential([keras.Input((6,)), layers.Dense(4, activation="tanh"), layers.Dense(1)])
        self.trackers = [keras.metrics.Mean(name=name) for name in ("maker_loss", "judge_loss")]
        self.built = True

    def compile(self):
        super().compile()
        self.for_maker, self.for_judge = keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.1)

    @property
    def metrics(self):
        return self.trackers

    def train_step(self, real):
        with tf.GradientTape(persistent=True) as tape:
            fake = tf.nn.compute_average_loss(self.judge(self.maker(real[:, ::-1])))
            losses = [-fake, fake - tf.nn.compute_average_loss(self.judge(real))]
        for part, optimizer, loss, tracker in zip(
            (self.maker, self.judge), (self.for_maker, self.for_judge), losses, self.trackers, strict=True
        ):
            optimizer.apply_gradients(
                zip(tape.gradient(loss, part.trainable_weights), part.trainable_weights, strict=True)
            )
            tracker.update_state(loss * tf.distribute.get_strategy().num_replicas_in_sync)
        return {tracker.name: tracker.result() for tracker in self.trackers}


def gan():
    model = Gan()
    model.compile()
    return model


@pytest.mark.parametrize("mode", [EAGER, GRAPH, XLA, reach("block"), [], [*GRAPH, *replicas(2)]], ids=str)
def test_a_models_own_train_step_runs(mode):
    assert_like_keras(gan, lambda: {"x": X, "batch_size": 8, "epochs": 2}, mode)


@both_modes
def test_own_steps_that_return_other_names_are_taken_at_their_word(mode):
    class Terse(keras.Sequential):
        def train_step(self, data):
            return {"own": super().train_step(data)["loss"] * 2}

        def test_step(self, data):
            return {"other": super().test_step(data)["loss"] + 1}

    def make():
        model = Terse([keras.Input((6,)), layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    assert_like_keras(make, lambda: DATA, mode)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.accumulation_steps=2"], "train.accumulation_steps cannot apply"),
        ([*XLA, *replicas(2)], "XLA on several replicas"),
        (["compile.precision=mixed_float16"], "loss scaling"),
    ],
)
def test_what_cannot_apply_to_an_own_step_is_refused(overrides, message):
    with pytest.raises(trainer.BadInput, match=message):
        fit(gan(), X, overrides=overrides)


def test_the_model_stays_plain_keras_and_a_second_call_traces_nothing():
    traces = []

    class Counting(layers.Layer):
        def call(self, x):
            traces.append(tf.executing_eagerly())
            return x

    ours, theirs = (seeded(lambda: classifier(Counting(), layers.BatchNormalization())) for _ in range(2))
    overrides = ["compile.jit_compile=true"]
    history = trainer.fit(ours, **DATA, shuffle=False, verbose=0, overrides=overrides)
    assert isinstance(history, callbacks.History)
    assert ours.history is history
    traces.clear()
    fit(ours, **DATA, overrides=overrides)
    assert traces == []
    ours.fit(**DATA, shuffle=False, verbose=0)
    theirs.fit(**DATA, shuffle=False, verbose=0, epochs=3)
    assert ours.evaluate(X, Y, verbose=0) == pytest.approx(theirs.evaluate(X, Y, verbose=0), rel=1e-4)
    with keras.saving.custom_object_scope({"Counting": Counting}):
        assert_same_weights(copy.deepcopy(ours), theirs, 1e-4)


def test_a_new_compile_or_frozen_layer_is_noticed():
    model = classifier()
    fit(model, X, Y)
    model.layers[0].trainable = False
    model.compile("sgd", "sparse_categorical_crossentropy")
    before = model.get_weights()
    fit(model, X, Y)
    assert int(model.optimizer.iterations) == 2
    assert [np.array_equal(*pair) for pair in zip(before, model.get_weights(), strict=True)] == [
        True,
        True,
        False,
        False,
    ]


def test_it_is_silent_and_leaves_the_process_as_it_was(capsys):
    def settings():
        root = logging.getLogger()
        switches = (tf.config.experimental.tensor_float_32_execution_enabled(), keras.config.dtype_policy().name)
        return (root.level, list(root.handlers), signal.getsignal(signal.SIGINT), dict(os.environ), switches)

    model, before = classifier(), settings()
    fit(
        model,
        **DATA,
        epochs=2,
        overrides=["deterministic=true", "compile.tf32=false", "compile.precision=mixed_bfloat16"],
    )
    assert settings() == before
    assert tf.timestamp() > 0  # which a deterministic process refuses
    assert capsys.readouterr() == ("", "")
    assert os.listdir() == []


def test_a_trained_model_can_be_freed():
    model = classifier()
    fit(model, X, Y)
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


def test_compile_flags_pin_choices_and_overrides_win():
    fit(classifier(run_eagerly=True, steps_per_execution=4), X, Y, overrides=["run_dir=a"])
    fit(classifier(run_eagerly=True), X, Y, overrides=["run_dir=b", *XLA])
    assert [summary(run)["effective"]["run_eagerly"] for run in "ab"] == [True, False]
    assert summary("a")["effective"]["steps_per_execution"] == 4


def test_no_overrides_are_the_config_that_hydra_would_compose():
    assert trainer.api._config([]) == trainer.api._config(["compile=auto"])


def test_it_works_inside_another_hydra_application():
    import hydra

    with hydra.initialize_config_dir(os.getcwd(), version_base="1.3"):
        fit(classifier(), X, Y, overrides=["seed=123456"])
        assert hydra.compose(overrides=["+a=1"]).a == 1


def test_an_error_in_the_users_layer_keeps_its_type():
    class Broken(layers.Layer):
        def call(self, x, training=False):
            if training:
                raise ZeroDivisionError("mine")
            return x

    with pytest.raises(ZeroDivisionError, match="mine"):
        fit(classifier(Broken()), X, Y, overrides=[])


STARTED = """
import os, sys, keras, numpy as np, tensorflow as tf, trainer
overrides = ["distribute=mirrored", "distribute.virtual_devices=3", "compile.threads=1", "run_dir=run"]
overrides.append("compile.xla_flags='--xla_cpu_enable_fast_math=false'")
if sys.argv[1] == "first":
    trainer.start(overrides)
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
trainer.fit(model, np.ones((6, 1)), np.ones(6), verbose=0, overrides=overrides)
print(tf.config.threading.get_intra_op_parallelism_threads(), os.environ["XLA_FLAGS"])
"""


def test_start_sets_what_tensorflow_reads_only_once(process):
    assert "Call trainer.start(overrides)" in process("never", program=("-c", STARTED), status=1).err
    assert process("first", program=("-c", STARTED)).out.split() == ["1", "--xla_cpu_enable_fast_math=false"]
    assert summary("run")["devices"] == ["CPU:0", "CPU:1", "CPU:2"]
