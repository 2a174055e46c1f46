"""Eager, graph and each reach of XLA give Keras's answer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import *

MODES = {"eager": EAGER, "graph": GRAPH, **{name: reach(name) for name in ("update", "step", "block", "clusters")}}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@every_mode
def test_twenty_updates_agree_with_model_fit(mode):
    x, y = classes(77)

    def arguments():
        return {"x": x, "y": y, "batch_size": 8, "epochs": 2, "validation_data": (x[:21], y[:21])}

    ours, _ = assert_like_keras(lambda: classifier(layers.BatchNormalization()), arguments, mode)
    assert int(ours.optimizer.iterations) == 20


@pytest.mark.parametrize("name", ["constant_folding", "remapping", "pruning", "common_subexpressions"])
def test_a_grappler_pass_can_be_off(name):
    x, y = classes()
    assert_like_keras(classifier, lambda: {"x": x, "y": y}, [*GRAPH, f"compile.grappler.{name}=false"])


def executed_ops(overrides):
    from tensorflow.python.eager import context

    model = classifier(layers.Lambda(lambda x: x * tf.math.erf(tf.constant(0.5))))
    with context.collect_graphs(optimized=True) as graphs:
        fit(model, *classes(32), overrides=overrides)
    return {node.op for node in max(graphs, key=lambda graph: len(graph.node)).node}


def test_switches_reach_the_graph_that_runs():
    assert "Erf" in executed_ops([*GRAPH, "compile.grappler.constant_folding=false"])
    assert not {"Erf", "_XlaRun"} & executed_ops(GRAPH)
    assert "_XlaRun" in executed_ops(reach("clusters"))


class Recorder(layers.Layer):
    """Counts how often each row number is seen, in training and in evaluation."""

    def __init__(self, rows):
        super().__init__()
        self.rows = rows
        self.seen = [self.add_weight(shape=(rows,), initializer="zeros", trainable=False) for _ in range(2)]

    def call(self, x, training=False):
        self.seen[bool(training)].assign_add(tf.reduce_sum(tf.one_hot(tf.cast(x[:, 0], tf.int32), self.rows), 0))
        return x


@pytest.mark.parametrize("batch_size", [1, 5, 23, 100])
@pytest.mark.parametrize("mode", [GRAPH, reach("block")], ids=["graph", "block"])
def test_every_example_counts_once_an_epoch(mode, batch_size):
    recorder, x = Recorder(23), column(*range(23))
    model = keras.Sequential([keras.Input((1,)), recorder, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-5), "mse")
    overrides = [*mode, "run_dir=run", "compile.steps_per_execution=3"]
    fit(model, x, x, batch_size=batch_size, epochs=2, shuffle=True, validation_data=(x, x), overrides=overrides)
    np.testing.assert_array_equal([seen.numpy() for seen in recorder.seen], 2)
    assert summary("run")["traces"] == 1 + (batch_size == 5)


@pytest.mark.parametrize("steps_per_execution", [1, 4, 8, 100])
def test_step_counts_are_exact(steps_per_execution):
    model = classifier(steps_per_execution=steps_per_execution)
    fit(model, tf.data.Dataset.from_tensor_slices(classes()).repeat().batch(4), steps_per_epoch=10, epochs=2)
    assert int(model.optimizer.iterations) == 20


def test_train_steps_ends_inside_an_epoch():
    model = classifier()
    history = fit(model, *classes(), batch_size=8, overrides=[*GRAPH, "train.steps=12"])
    assert (int(model.optimizer.iterations), len(history["loss"])) == (12, 3)


def orders(seed, overrides=()):
    batches = []

    class Peek(layers.Layer):
        def call(self, x, training=False):
            batches.extend(x.numpy().ravel().tolist() if training else [])
            return x

    model = keras.Sequential([keras.Input((1,)), Peek(), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    x = column(*range(12))
    fit(model, x, x, epochs=2, shuffle=True, overrides=[*EAGER, f"seed={seed}", *overrides])
    return batches[:12], batches[12:]


def test_order_depends_on_seed_and_epoch_alone():
    first, second = orders(1)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(12))
    assert orders(1, ["train.batch_size=5"]) == (first, second)
    assert orders(2) != (first, second)


@both_modes
def test_a_seed_gives_the_same_run_and_another_does_not(mode):
    def weights(seed):
        model = seeded(lambda: classifier(layers.Dropout(0.5)))
        fit(model, *classes(), batch_size=8, shuffle=True, overrides=[*mode, f"seed={seed}"])
        return model.get_weights()[0]

    first = weights(1)
    np.testing.assert_array_equal(first, weights(1))
    assert not np.allclose(first, weights(2))


@pytest.mark.parametrize("rewrites", ["false", "true"])
@pytest.mark.parametrize("mode", [EAGER, GRAPH, XLA, reach("block")], ids=["eager", "graph", "step", "block"])
def test_dropout_masks_change_every_step(mode, rewrites):
    # Each step adds 1 to the weights whose input was kept. With one mask throughout, each would be 0 or 8.
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((400,)), layers.Dropout(0.5, seed=1), dense])
    model.compile(keras.optimizers.SGD(0.5), lambda _, y: -y)
    fit(model, np.ones((8, 400)), np.ones(8), batch_size=1, overrides=[*mode, f"compile.rewrites={rewrites}"])
    kept = model.get_weights()[0]
    assert kept.mean() == pytest.approx(4, abs=0.3)
    assert kept.var() == pytest.approx(2, abs=0.5)


class Branching(layers.Layer):
    def call(self, x):
        if tf.reduce_sum(x) > 0:
            x = x * 2
        for _ in range(tf.shape(x)[1] // 3):
            x = x + 0.1
        halvings = tf.constant(0)
        while halvings < 2:
            x, halvings = x / 2, halvings + 1
        return x

    def compute_output_shape(self, shape):
        return shape


def branching_loss(y, y_pred):
    error = tf.abs(y - y_pred)
    if tf.reduce_mean(error) > 1:
        error = error * 3
    return error


@pytest.mark.parametrize("mode", [GRAPH, XLA, reach("block")], ids=["graph", "step", "block"])
def test_python_control_flow_on_tensors_trains(mode):
    def make(**compile):
        model = keras.Sequential([keras.Input((6,)), layers.Dense(6), Branching(), layers.Dense(1)])
        model.compile("sgd", branching_loss, **compile)
        return model

    x, y = classes()
    ours, theirs = seeded(make), seeded(lambda: make(run_eagerly=True))
    theirs.fit(x, y * 1.0, batch_size=8, shuffle=False, verbose=0)
    fit(ours, x, y * 1.0, batch_size=8, overrides=mode)
    assert_same_weights(ours, theirs)


def test_a_loop_past_its_limit_stops_the_run():
    model = keras.Sequential([keras.Input((6,)), layers.Dense(6), Branching()])
    model.compile("sgd", "mse")
    with pytest.raises(trainer.Diverged, match="loop_limit"):
        fit(model, classes()[0], classes()[0], overrides=[*XLA, "compile.loop_limit=1"])


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
@both_modes
def test_mixed_precision_is_used_then_put_back(mode, precision):
    seen = {}

    class Probe(layers.Dense):
        def call(self, x):
            seen[self.name] = x.dtype.name
            return super().call(x)

    def make():
        model = keras.Sequential([keras.Input((6,)), *(Probe(3, name=name) for name in ("low", "kept", "out"))])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    ours, exact = seeded(make), seeded(make)
    fit(exact, *classes(), batch_size=8)
    fit(
        ours,
        *classes(),
        batch_size=8,
        overrides=[*mode, f"compile.precision={precision}", "compile.keep_float32=[kept]"],
    )
    assert seen == {"low": precision.removeprefix("mixed_"), "kept": "float32", "out": "float32"}
    assert {layer.dtype_policy.name for layer in ours.layers} == {"float32"}
    assert_same_weights(ours, exact, 2e-3)


def test_loss_scaling_saves_gradients_that_float16_would_lose():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, use_bias=False), layers.Identity()])
    model.set_weights([np.zeros((1, 1))])
    model.compile(keras.optimizers.SGD(1e8), lambda _, y: 1e-8 * y)
    fit(model, column(1), column(0), overrides=[*GRAPH, "compile.precision=mixed_float16"])
    assert slope(model) == pytest.approx(-1, rel=1e-2)


def test_an_op_without_an_xla_kernel_is_named_with_its_layer():
    model = classifier(layers.Lambda(lambda x: x + tf.strings.to_number(tf.as_string(x)), name="stringy"))
    with pytest.raises(trainer.BadInput, match=r"op (AsString|StringToNumber) in layer stringy.*compile=graph"):
        fit(model, *classes(), overrides=XLA)


def test_xla_does_not_hide_an_id_out_of_range():
    model = keras.Sequential([keras.Input((2,), dtype="int32"), layers.Embedding(4, 2), layers.Flatten()])
    model.compile("sgd", "mse")
    with pytest.raises(trainer.Diverged, match="out of range"):
        fit(model, np.array([[1, 3], [1, 4]]), np.zeros((2, 4)), batch_size=1, overrides=XLA)


def test_without_a_seed_the_order_follows_keras_s_seed_and_differs_between_calls():
    def slopes():
        model, found = line(keras.optimizers.SGD(0.25)), []
        for _ in range(2):
            model.set_weights([np.zeros((1, 1))])
            fit(model, column(*[1] * 12), column(*range(12)), batch_size=1, shuffle=True)
            found.append(slope(model))
        return found

    first = seeded(slopes)
    assert first[0] != first[1]
    assert seeded(slopes) == first != seeded(slopes, 1)


def test_an_op_with_no_deterministic_form_is_refused_by_name(cli):
    command = ["model=convnet", "deterministic=true", "train.steps=2"]
    err = cli("+experiment=xla_gpu", *command, status=2).err
    assert "MaxPoolGrad in layer max_pooling2d" in err
    assert "compile.xla_reach=update" in err
    cli("+experiment=xla_gpu", *command, "compile.xla_reach=update")
