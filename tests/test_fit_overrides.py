"""A model's and an optimizer's own methods run, and `trainer.enabled` reaches code that calls `fit` itself."""

import functools

import keras
import pytest
import tensorflow as tf
from keras import layers
from support import *

from trainer.engine.program import Program

X, Y = classes(36)
DATA = {"x": X, "y": Y, "batch_size": 8, "epochs": 6}


@pytest.fixture(autouse=True)
def steps(monkeypatch, clock):
    """How many we ran ourselves, in training and in validation."""
    counts, run = {True: 0, False: 0}, Program.run

    def counting(program, reader, count):
        block = run(program, reader, count)
        counts[program.step.training] += block.steps
        return block

    monkeypatch.setattr(Program, "run", counting)
    return counts


def of_class(kind, **compile):
    model = kind([keras.Input((6,)), layers.Dense(4, "tanh"), layers.Dense(1)])
    model.compile(**{"optimizer": "adam", "loss": "mse"} | compile)
    return model


class Preprocessing(keras.Sequential):
    """As a KerasHub task does it: raw data in, a dataset to Keras, and no use of the cached validation data."""

    def batches(self, x, y, batch_size):
        return (
            tf.data.Dataset.from_tensor_slices((x, y)).batch(batch_size).map(lambda x, y: (tf.strings.to_number(x), y))
        )

    def fit(self, x=None, y=None, batch_size=4, scale=1.0, **more):
        return super().fit(self.batches(x, y * scale, batch_size), batch_size=batch_size, **more)

    def evaluate(self, x=None, y=None, batch_size=None, sample_weight=None, **more):
        more.pop("_use_cached_eval_dataset", None)
        return super().evaluate(self.batches(x, y, batch_size), **more) | {"extra": 7.0}


@graph_and_auto
def test_a_model_s_own_fit_and_evaluate_run_with_their_own_defaults_and_arguments(mode, steps):
    texts = tf.constant(X.astype(str))
    arguments = {"x": texts, "y": Y, "scale": 2.0, "epochs": 3, "validation_data": (texts[:8], Y[:8])}
    ours, _ = assert_like_keras(lambda: of_class(Preprocessing), lambda: arguments, mode)
    assert (steps, ours.history.history["val_extra"]) == ({True: 27, False: 6}, [7, 7, 7])


def test_an_own_evaluate_that_hands_everything_on(steps):
    class Doubling(keras.Sequential):
        def evaluate(self, *given, **named):
            return {name: 2 * value for name, value in super().evaluate(*given, **named).items()}

    assert_like_keras(lambda: of_class(Doubling), lambda: DATA | {"validation_split": 0.3}, GRAPH)
    assert steps[False] == 12


def test_an_own_fit_that_calls_us_runs_once():
    class Ours(keras.Sequential):
        def fit(self, x, y, **more):
            return trainer.fit(self, x, y + 1, **more, overrides=GRAPH)

    model = Ours([keras.Input((1,)), layers.Dense(1, kernel_initializer="zeros")])
    model.compile("sgd", "mse")
    assert model.fit(column(0), column(0), verbose=0).history["loss"] == [1]


def test_a_tracker_that_has_wrapped_fit_records(monkeypatch, steps):
    recorded, original = [], keras.Model.fit

    @functools.wraps(original)
    def tracking(model, *given, callbacks=(), **named):
        logging = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: recorded.append(logs["loss"]))
        return original(model, *given, callbacks=[*callbacks, logging], **named)

    monkeypatch.setattr(keras.Model, "fit", tracking)
    assert fit(classifier(), **DATA)["loss"] == recorded
    assert steps[True] == 30


def test_enabled_lasts_for_its_block_and_refuses_bad_overrides_at_once(steps):
    ours, theirs = seeded(classifier), seeded(classifier)
    with pytest.raises(ZeroDivisionError), trainer.enabled([*XLA, "run_dir=run"]):
        ours.fit(X, Y, 8, 2, 0, shuffle=False)
        raise ZeroDivisionError
    theirs.fit(X, Y, 8, 2, 0, shuffle=False)
    assert (steps[True], summary("run")["effective"]["jit_compile"]) == (10, True)
    assert_same_weights(ours, theirs)
    with pytest.raises(trainer.BadInput, match=r"compile\.jit"), trainer.enabled(["compile.jit=true"]):
        pass


def test_keras_tuner_searches_through_us(steps):
    import keras_tuner

    def search(folder):
        def build(choices):
            rate = choices.Choice("rate", [1e-4, 0.05])
            return seeded(lambda: classifier(optimizer=keras.optimizers.Adam(rate)))

        tuner = keras_tuner.GridSearch(build, "val_loss", directory=folder, seed=0)
        stopping = keras.callbacks.EarlyStopping(patience=1)
        tuner.search(**DATA, validation_data=(X, Y), shuffle=False, verbose=0, callbacks=[stopping])
        return [trial.score for trial in tuner.oracle.get_best_trials(2)], tuner.get_best_models()[0]

    with trainer.enabled():
        scores, best = search("ours")
    expected, theirs = search("theirs")
    assert (steps[True], scores) == (60, pytest.approx(expected, rel=1e-4))
    assert_same_weights(best, theirs)


class Halving(keras.optimizers.SGD):
    def apply_gradients(self, pairs):
        return super().apply_gradients([(tf.where(tf.math.is_finite(g), g / 2, 0.0), weight) for g, weight in pairs])


@graph_and_auto
@pytest.mark.parametrize("accumulation", [None, 2])
def test_an_optimizer_s_own_apply_gradients_runs(mode, accumulation):
    assert_like_keras(
        lambda: classifier(optimizer=Halving(0.5, gradient_accumulation_steps=accumulation)), lambda: DATA, mode
    )


def test_an_optimizer_may_repair_gradients_that_are_not_finite():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(Halving(), lambda _, y: keras.ops.sqrt(y))
    assert fit(model, column(1), column(1), epochs=2)["loss"] == [0, 0]


class OwnScaling(keras.optimizers.SGD):
    def scale_loss(self, loss):
        return loss**2


class OwnFunction(keras.Sequential):
    def make_train_function(self, force=False):
        super().make_train_function(force)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: classifier(optimizer=OwnScaling()), "OwnScaling scales the loss"),
        (lambda: of_class(OwnFunction), "own make_train_function"),
    ],
)
def test_what_we_would_bypass_is_refused_by_name(make, message):
    with pytest.raises(trainer.BadInput, match=message):
        fit(make(), X, Y)


class ByTheGuide(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=y_pred)
        self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [y, y_pred]))
        return {metric.name: metric.result() for metric in self.metrics}


class WithVectors(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data) | {
            "sums": tf.reduce_sum(data[0], 0),
            "rows": tf.shape(data[0])[0],
            "of_each": data[0][:, 0],
        }


class FewerMetrics(keras.Sequential):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        logs = super().compute_metrics(x, y, y_pred, sample_weight)
        return {"loss": logs["loss"] * 100, "means": tf.reduce_mean(x, 0)}


@pytest.mark.parametrize("mode", [GRAPH, [], XLA, EAGER], ids=str)
@pytest.mark.parametrize("kind", [ByTheGuide, WithVectors, FewerMetrics])
def test_what_own_methods_return_is_logged_as_keras_logs_it(mode, kind):
    assert_like_keras(lambda: of_class(kind, metrics=["mae"]), lambda: DATA, mode)


def test_a_batch_hook_gets_what_the_step_returned_though_the_epoch_gets_the_metrics():
    class OfTheBatch(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data) | {"loss": data[1][0, 0]}

    model, seen = OfTheBatch([keras.Input((1,)), layers.Dense(1, kernel_initializer="zeros")]), []
    model.compile(keras.optimizers.SGD(0.0), "mse")
    noting = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs["loss"]))
    history = fit(model, column(0, 0), column(2, 4), batch_size=1, callbacks=[noting])
    assert (seen, history["loss"]) == ([2, 4], [10])


class Nested(keras.Model):
    """Trains a compiled sub-model through that model's own optimizer, and counts in a plain variable."""

    def __init__(self):
        super().__init__()
        self.inner, self.built = classifier(layers.Dropout(0.2)), True
        self.count = {"steps": tf.Variable(0.0)}
        self.compile()

    def train_step(self, data):
        x, y = data
        return self.inner.train_step((x / self.count["steps"].assign_add(1.0), y))


def test_a_sub_model_s_optimizer_counts_the_real_steps_alone(clock):
    ours, _ = assert_like_keras(Nested, lambda: DATA, [])
    assert (int(ours.inner.optimizer.iterations), ours.count["steps"].numpy()) == (30, 30)
    assert "block" in clock.reaches


def test_every_variable_that_the_step_touches_resumes():
    def train(run, epochs):
        model = seeded(Nested)
        fit(model, **DATA | {"epochs": epochs}, overrides=[*GRAPH, f"run_dir={run}"])
        return model

    train("run", 2)
    resumed = train("run", 4)
    assert (summary("run")["resumed_from_step"], int(resumed.inner.optimizer.iterations)) == (10, 20)
    assert_same_weights(resumed, train("whole", 4), 0)


def test_a_variable_that_is_made_in_the_first_step():
    class Late(layers.Layer):
        def call(self, x, training=False):
            if training and not hasattr(self, "total"):
                self.total = tf.Variable(tf.zeros(x.shape[1:]), trainable=False)
            return x + self.total.assign_add(tf.ones(x.shape[1:])) / 100 if training else x

    assert_like_keras(lambda: classifier(Late()), lambda: DATA, GRAPH)
