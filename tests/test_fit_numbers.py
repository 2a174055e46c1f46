"""The values of `Model.fit`'s arguments, and numbers that are easily got wrong."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import *

pytestmark = pytest.mark.usefixtures("clock")
X, Y = classes()
DATA = {"x": X, "y": Y, "batch_size": 8, "epochs": 2, "validation_data": (X, Y)}


@pytest.mark.parametrize(
    "given",
    [
        {"steps_per_epoch": 0},
        {"steps_per_epoch": -1},
        {"steps_per_epoch": np.int64(3), "batch_size": None},
        {"validation_steps": -1},
        {"validation_steps": 99},
        {"validation_freq": [2]},
        {"validation_batch_size": 7},
        {"validation_split": 0.5},  # which validation_data overrides
        {"batch_size": 0},
        {"batch_size": 1000},
        {"epochs": 0},
        {"initial_epoch": 5},
        {"shuffle": "batch"},
        {"verbose": False},
    ],
    ids=str,
)
def test_a_value_that_keras_takes(given):
    assert_like_keras(classifier, lambda: DATA | given, GRAPH)


@pytest.mark.parametrize(
    "given",
    [
        {"steps_per_epoch": 2.4},
        {"steps_per_epoch": float("inf")},
        {"validation_steps": 0.5},
        {"validation_freq": 0},
        {"validation_freq": "often"},
        {"epochs": 1.5},
        {"epochs": None},
        {"initial_epoch": "1"},
        {"batch_size": -8},
        {"validation_batch_size": 2.5},
        {"validation_split": 1.0, "validation_data": None},
        {"verbose": "loud"},
    ],
    ids=str,
)
def test_a_value_that_cannot_be_used_is_refused_by_name(given):
    with pytest.raises(trainer.BadInput, match=f"^{next(iter(given))}="):
        fit(classifier(), **DATA | given)


def test_keras_s_limits_for_a_try_hold():
    keras.config.set_max_epochs(1)
    keras.config.set_max_steps_per_epoch(2)
    try:
        ours, _ = assert_like_keras(classifier, lambda: DATA, GRAPH)
    finally:
        keras.config.set_max_epochs(None)
        keras.config.set_max_steps_per_epoch(None)
    assert int(ours.optimizer.iterations) == 2


def test_a_subclass_of_callback_list_keeps_its_hooks():
    class Counting(keras.callbacks.CallbackList):
        batches = 0

        def on_train_batch_end(self, batch, logs=None):
            self.batches += 1

    fit(classifier(), **DATA, callbacks=(counting := Counting([keras.callbacks.EarlyStopping()])))
    assert counting.batches == 10


@pytest.mark.parametrize("mode", [GRAPH, [], replicas(2), EAGER], ids=str)
def test_a_weight_that_holds_minus_infinity_is_no_divergence(mode):
    class Masking(layers.Layer):
        def build(self, shape):
            first_off = keras.initializers.Constant([-np.inf] + [0] * 7)
            self.mask = self.add_weight((8,), first_off, trainable=False)

        def call(self, x):
            return keras.ops.softmax(x + self.mask)

    assert_like_keras(lambda: classifier(Masking()), lambda: DATA, [*mode, "run_dir=run"])
    assert summary("run")["status"] == "finished"


@pytest.mark.parametrize("mode", [GRAPH, XLA, [*GRAPH, *replicas(2)]], ids=str)
def test_a_growing_buffer_is_not_traced_for_each_length(mode):
    traces, counts = [], []

    class Counting(layers.Layer):
        def call(self, x):
            traces.append(x.shape[0])
            return x

    ours, theirs = seeded(lambda: classifier(Counting())), seeded(lambda: classifier(layers.Identity()))
    for rows in range(3, 40, 2):
        counts.append(len(traces))
        fit(ours, X[:rows], Y[:rows], batch_size=8, overrides=mode)
        theirs.fit(X[:rows], Y[:rows], batch_size=8, shuffle=False, verbose=0)
    assert len(traces) == counts[8] <= 12
    assert_same_weights(ours, theirs, 1e-4)


class Resetting(keras.callbacks.Callback):
    def on_train_end(self, logs=None):
        self.model.set_weights([np.zeros_like(one) for one in self.model.get_weights()])


@graph_and_auto
@pytest.mark.parametrize(("use_ema", "callbacks"), [(True, []), (False, [Resetting()])])
def test_the_summary_scores_the_model_that_is_saved(mode, use_ema, callbacks):
    model = classifier(optimizer=keras.optimizers.Adam(0.1, use_ema=use_ema))
    history = fit(model, **DATA | {"epochs": 5}, callbacks=callbacks, overrides=[*mode, "run_dir=run"])
    saved = keras.saving.load_model("run/model.keras").evaluate(X, Y, verbose=0)[0]
    assert summary("run")["metrics"]["val_loss"] == pytest.approx(saved, rel=1e-4)
    assert history["val_loss"][-1] != pytest.approx(saved, rel=0.05)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


class OwnSgd(keras.optimizers.SGD):
    pass


@pytest.mark.parametrize("mode", [GRAPH, XLA, [*XLA, *replicas(2)], [*GRAPH, "own"]], ids=str)
@pytest.mark.parametrize(
    ("optimizer", "moved"),
    [
        # The row's gradient is 1 + 1. Apart, the squares would sum to 2, and the norm would be the root of that.
        (lambda: keras.optimizers.Adagrad(1.0, 0.0, epsilon=1e-12), 2 / 4**0.5),
        (lambda: keras.optimizers.Adam(1.0, epsilon=1e-12), 1.0),
        (lambda: keras.optimizers.SGD(1.0, clipnorm=0.5), 0.5),
        (lambda: OwnSgd(1.0, global_clipnorm=0.5), 0.5),
        (lambda: keras.optimizers.SGD(1.0, clipvalue=1.5), 1.5),
        (lambda: keras.optimizers.SGD(1.0), 2.0),
    ],
)
def test_an_embedding_s_slices_are_summed_before_they_are_squared_or_clipped(mode, optimizer, moved):
    kind = OwnStep if "own" in mode else keras.Sequential
    model = kind([keras.Input((2,), dtype="int32"), layers.Embedding(3, 1, "zeros"), layers.Flatten()])
    model.compile(optimizer(), lambda _, y: tf.reduce_sum(y, 1))
    fit(model, np.ones((2, 2), "int32"), np.zeros(2), overrides=[one for one in mode if one != "own"])
    assert model.get_weights()[0].ravel() == pytest.approx([0, -moved, 0], rel=1e-4)
