"""A model means the same under XLA, or `auto` keeps it out and says why, and a pinned plan names what it loses."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from support import *

from trainer.compilation import draws
from trainer.compilation.legality import Hazards
from trainer.data.examples import Description
from trainer.engine import probe
from trainer.models import assembly

X, Y = classes(200)
TABLE = np.arange(10, dtype="float32")


def bad_row(x):
    """1 for the one row that the tests mark, and 0 for all others."""
    return ops.cast(x[:, :1] > 99, "int32")


def asserting(x):
    tf.debugging.assert_less(x, 99.0, message="too large")
    return x


FAULTS = {
    "assertion": (asserting, "too large"),
    "take": (lambda x: x + ops.take(TABLE, 99 * bad_row(x)), "index is out of range"),
    "gather_nd": (lambda x: x + tf.gather_nd(TABLE, 99 * bad_row(x))[:, None], "index is out of range"),
    "division": (lambda x: x + ops.cast(1 // (1 - bad_row(x)), "float32"), "divided by zero"),
    "numerics": (
        lambda x: x + tf.minimum(tf.debugging.check_numerics(1 / ops.cast(1 - bad_row(x), "float32"), "mine"), 1),
        "mine",
    ),
}


def with_first(function):
    stack = [layers.Lambda(function, output_shape=(6,), name="first"), layers.Dense(3, activation="softmax")]
    model = keras.Sequential([keras.Input((6,)), *stack])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


@pytest.mark.parametrize("mode", [GRAPH, [], XLA], ids=str)
@pytest.mark.parametrize(("function", "message"), FAULTS.values(), ids=FAULTS)
def test_what_stops_keras_stops_us_with_the_same_weights(clock, mode, function, message):
    x, (ours, theirs) = X.copy(), (seeded(lambda: with_first(function)) for _ in range(2))
    x[150, 0] = 100
    with pytest.raises(tf.errors.InvalidArgumentError):
        theirs.fit(x, Y, batch_size=4, shuffle=False, verbose=0)
    with pytest.raises(tf.errors.InvalidArgumentError, match=None if mode == GRAPH else f"layer first.*{message}"):
        fit(
            ours,
            x,
            Y,
            batch_size=4,
            callbacks=[keras.callbacks.LambdaCallback(on_batch_end=lambda *_, **__: None)][: not mode],
            overrides=mode,
        )
    assert mode == GRAPH or clock.reaches & {"step", "block"}
    if mode != GRAPH:  # a graph's failing op races with its update
        expected = seeded(lambda: with_first(function))
        expected.fit(x[:148], Y[:148], batch_size=4, shuffle=False, verbose=0)
        assert_same_weights(ours, expected)


@pytest.mark.parametrize("mode", [XLA, reach("block"), [*XLA, *replicas(2)]], ids=str)
@pytest.mark.parametrize(("tokens", "label", "message"), [(4, 1, "layer words, an index"), (1, 2, "a label")])
def test_a_bad_id_or_label_in_the_validation_data_is_an_error(mode, tokens, label, message):
    model = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(4, 2, name="words")])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    held_out = (np.array([1, 1, tokens, 1]), np.array([0, 0, label, 0]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{message} is out of range.*validation data"):
        fit(model, np.ones(4, "int32"), np.ones(4), validation_data=held_out, overrides=mode)


def test_more_positions_than_a_table_has_are_an_error_under_xla():
    with pytest.raises(tf.errors.InvalidArgumentError, match="index is out of range"):
        fit(with_first(lambda x: x + ops.take(TABLE[:5], ops.arange(6))), X, Y, overrides=XLA)


@pytest.mark.parametrize("name", ["mlp", "convnet", "resnet", "transformer", "lstm"])
def test_an_ordinary_model_loses_nothing_under_xla(name):
    tokens = name in ("transformer", "lstm")
    description = (
        Description([8], 5, "next_token", vocabulary=5) if tokens else Description([8, 8, 1], 5, "classification")
    )
    model = assembly.build(compose([f"model={name}"]), description)
    model.compile("adamw", "sparse_categorical_crossentropy", metrics=["accuracy"])
    x = tf.zeros([3, *description.input_shape], "int32" if tokens else "float32")
    assert probe.trace(model, probe.spec_of((x, x if tokens else tf.zeros([3])))).hazards == Hazards()


def in_a_branch(x):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: x + ops.take(TABLE, bad_row(x)), lambda: x)


def past_the_end_in_a_rare_branch(x):
    return tf.cond(tf.reduce_sum(x) > 1e6, lambda: x + tf.gather(x, [6], axis=1), lambda: x + tf.gather(x, [5], axis=1))


def own_stateful_draw(x):
    return x + tf.random.normal(tf.shape(x))


def truncated(x):
    return x + keras.random.truncated_normal(ops.shape(x), seed=3)


@pytest.mark.parametrize(
    ("function", "lost"),
    [
        (in_a_branch, "the check of the op GatherV2 in layer first"),
        (past_the_end_in_a_rare_branch, "the check of the op GatherV2 in layer first"),
        (own_stateful_draw, "the op RandomStandardNormal in layer first"),
        (truncated, "the random numbers of the op StatelessTruncatedNormalV2 in layer first"),
    ],
)
def test_auto_stays_out_of_xla_and_a_pinned_plan_names_what_it_loses(clock, capsys, function, lost):
    arguments = {"x": X, "y": Y, "batch_size": 8, "epochs": 3, "verbose": 2}
    assert_like_keras(lambda: with_first(function), lambda: arguments, [])
    assert not clock.reaches & {"step", "block"}
    assert lost in capsys.readouterr().out
    with pytest.warns(UserWarning, match=lost):
        fit(with_first(function), X, Y, overrides=[*XLA, "run_dir=run"])
    assert lost in summary("run")["effective"]["dropped"][0]


def test_a_constant_index_within_range_keeps_no_branch_out_of_xla():
    model = with_first(lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x + tf.gather(x, [5], axis=1), lambda: x))
    assert probe.trace(model, probe.spec_of((tf.constant(X), tf.constant(Y)))).hazards == Hazards()


def test_a_deterministic_run_refuses_a_plan_that_ignores_a_seed():
    with pytest.raises(trainer.BadInput, match="ignores the seed of the op RandomStandardNormal in layer first"):
        fit(with_first(own_stateful_draw), X, Y, overrides=[*XLA, "deterministic=true"])


def test_an_optimizer_that_draws_is_kept_out_of_xla_too(clock):
    class Langevin(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient + tf.random.normal(gradient.shape), variable, learning_rate)

    assert "RandomStandardNormal" in tuned(classifier(optimizer=Langevin())).notes[0]
    assert clock.reaches == {None}


DRAWS = {
    "uniform": lambda seed: keras.random.uniform((3, 7), -2, 5, seed=seed),
    "float16": lambda seed: keras.random.uniform((9,), dtype="float16", seed=seed),
    "bfloat16": lambda seed: keras.random.uniform((9,), dtype="bfloat16", seed=seed),
    "normal": lambda seed: keras.random.normal((5, 3), seed=seed),
    "scalar": lambda seed: keras.random.normal((), seed=seed),
    "integers": lambda seed: keras.random.randint((11,), -3, 1000, seed=seed),
    "shuffle": lambda seed: keras.random.shuffle(ops.arange(9), seed=seed),
    "dropout": lambda seed: keras.random.dropout(ops.ones((4, 5)), 0.5, (4, 1), seed=seed),
    "generator": lambda seed: seed.plain.normal((7,)) + seed.plain.uniform((7,)),
}


@pytest.mark.parametrize("device", ["CPU", "GPU"])  # the form for a GPU runs on a CPU too
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_xla_draws_what_a_graph_does(draw, device):
    ours, theirs = keras.random.SeedGenerator(5), keras.random.SeedGenerator(5)
    ours.plain, theirs.plain = tf.random.Generator.from_seed(1), tf.random.Generator.from_seed(1)

    @tf.function(jit_compile=True, autograph=False)
    def compiled():
        with draws.like_a_graph(device, in_xla=True, in_float32=False):
            return draw(ours)

    for _ in range(2):
        np.testing.assert_allclose(np.asarray(compiled(), "float32"), np.asarray(draw(theirs), "float32"), atol=2e-6)


@pytest.mark.parametrize("stream", [False, True])
@both_modes
def test_a_step_that_diverges_only_when_compiled_says_so(mode, stream):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, "sigmoid", False, kernel_initializer="ones")])
    model.compile("sgd", lambda _, p: -ops.log(1 - p + 1e-10))
    data = (column(0, 0, 50, 0), column(0, 0, 0, 0))
    data = [tf.data.Dataset.from_tensor_slices(data).batch(1)] if stream else data
    with pytest.raises(trainer.Diverged, match=r"step 3\..*finite when the model runs eagerly.*compile=eager"):
        fit(model, *data, batch_size=None if stream else 1, overrides=mode)
    assert np.isfinite(fit(model, *data, batch_size=None if stream else 1, overrides=EAGER)["loss"]).all()
