"""Each rewrite gives the outputs, gradients and state of the layer as Keras runs it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from keras import layers
from support import *

from trainer.compilation import rewrites
from trainer.compilation.compiler import Compiler
from trainer.compilation.plan import Plan
from trainer.config.schema import REWRITES
from trainer.engine.variables import preserved
from trainer.tuning.layer_check import check_layers

reaches = st.sampled_from([None, "update", "step"])
yes_no = st.booleans()


def check(
    name,
    build,
    shapes,
    reach,
    training=True,
    precision=None,
    tolerance=1e-4,
    order=1,
    dynamic=False,
    replaced=1,
    kernels=False,
):
    """`build` maps Keras inputs to outputs. Shapes include the batch. `replaced` layers must really be rewritten."""
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    inputs = [keras.Input(shape[1:]) for shape in shapes]
    # An output layer stays in float32, and the layer under test must not be that.
    model = keras.Model(inputs, [layers.Identity()(one) for one in keras.tree.flatten(build(*inputs))])
    start = [
        np.abs(one) if "variance" in weight.name else one
        for weight in model.weights
        for one in [random.normal(0, 0.4, weight.shape)]
    ]
    data = [tf.constant(random.normal(size=shape), tf.float32) for shape in shapes]
    plan = Plan(xla_reach=reach, rewrites=(name,), precision=precision, kernels=kernels)
    target = rewrites.Target.of(plan, "CPU")
    assert name in rewrites.fitting(model, target)

    def gradients(data):
        sources = [*data, *(weight.value for weight in model.trainable_weights)]
        with tf.GradientTape() as outer:
            outer.watch(data)
            with tf.GradientTape() as tape:
                tape.watch(data)
                outputs = keras.tree.flatten(model(data, training=training))
                loss = sum(tf.reduce_sum(tf.sin(one)) for one in outputs)
            if order == 2:
                loss = tf.reduce_sum(tf.square(tape.gradient(loss, data[0])))
            else:
                outer = tape
        return [*outputs, *outer.gradient(loss, sources, unconnected_gradients="zero")]

    def results(function):
        model.set_weights(start)
        with preserved(model.non_trainable_variables):  # for the seeds
            return [np.array(one) for one in (*function(data), *model.get_weights())]

    def unknown_batch(data):
        return gradients([tf.compat.v1.placeholder_with_default(one, [None, *one.shape[1:]]) for one in data])

    expected = results(gradients)
    entry = Compiler(model, plan).entry(unknown_batch if dynamic else gradients, "step")
    for ours, theirs in zip(results(entry), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance * max(np.abs(theirs).max(initial=0), 1))
    assert len(entry.compiler.rewritten[name]) == replaced
    assert bool(entry.compiler.kernels) == kernels
    if training and order == 1 and not dynamic:
        assert_passes_the_layer_check(model, plan, data, replaced)


def assert_passes_the_layer_check(model, plan, data, replaced):
    model.compile("sgd", "mse")
    targets = [one.numpy() for one in keras.tree.flatten(model(data))]
    _, ready = prepared(model, data=(data, targets), batch_size=len(data[0]))
    assert check_layers(ready, plan) == []
    assert len(ready.session.checked - ready.session.unfit.keys()) >= replaced


def test_the_config_knows_every_rewrite():
    assert tuple(rewrite.name for rewrite in rewrites.ALL) == REWRITES


@settings(max_examples=12)
@given(
    st.sampled_from([(4, 3, 2, 5), (3, 6, 2), (2, 2, 3, 2, 3), (1, 1, 1, 2)]), yes_no, yes_no, yes_no, yes_no, yes_no
)
def test_batch_norm(shape, center, scale, trainable, training, dynamic):
    layer = layers.BatchNormalization(momentum=0.7, epsilon=0.01, center=center, scale=scale, trainable=trainable)
    check("fused_batch_norm", layer, [shape], None, training, dynamic=dynamic)


@settings(max_examples=6)
@given(st.sampled_from([(4, 5), (3, 2, 7)]), st.sampled_from([1e-6, 0.1]), reaches, yes_no)
def test_layer_norm(shape, epsilon, reach, dynamic):
    check("fused_layer_norm", layers.LayerNormalization(epsilon=epsilon), [shape], reach, dynamic=dynamic)


@settings(max_examples=10)
@given(
    st.sampled_from([(2, 3, 4), (2, 3, 50, 2)]),
    yes_no,
    st.sampled_from([None, "gelu", "silu", "softmax"]),
    reaches,
    yes_no,
)
def test_dense(shape, use_bias, activation, reach, dynamic):
    check("flat_dense", layers.Dense(5, activation, use_bias), [shape], reach, dynamic=dynamic)


@pytest.mark.parametrize(
    ("equation", "output", "bias"), [("abcd,cde->abe", (3, 5), "e"), ("...d,def->...ef", (2, 3), None)]
)
def test_einsum_dense(equation, output, bias):
    check("flat_dense", layers.EinsumDense(equation, output, bias_axes=bias), [(2, 3, 4, 2)], "step")


@settings(max_examples=10)
@given(yes_no, st.sampled_from([None, "keys", "pairs"]), yes_no, st.sampled_from([None, "update"]), yes_no)
@example(True, "pairs", True, "update", False)
def test_attention(causal, mask, cross, reach, dynamic):
    def build(x, other):
        memory = other if cross else x
        allowed = x[:, :, :1] * keras.ops.transpose(memory[:, :, :1], (0, 2, 1)) > 0.5 if mask == "pairs" else None
        memory = masked(memory) if mask == "keys" else memory
        return layers.MultiHeadAttention(2, 3, 4)(x, memory, attention_mask=allowed, use_causal_mask=causal)

    check("fused_attention", build, [(3, 5, 6), (3, 4, 6)], reach, dynamic=dynamic)


def masked(x):
    """Masks about half of the steps, at the start and in the middle too."""
    return layers.Masking()(x * keras.ops.cast(x[:, :, :1] > 0, "float32"))


@settings(max_examples=18)
@given(
    st.sampled_from([layers.LSTM, layers.GRU, layers.SimpleRNN]),
    st.fixed_dictionaries(
        dict.fromkeys(["return_sequences", "go_backwards", "use_bias", "zero_output_for_mask"], yes_no)
    ),
    yes_no,
    yes_no,
    st.sampled_from([3, 17]),
    reaches,
    yes_no,
)
def test_recurrent(kind, options, has_mask, has_state, rows, reach, dynamic):
    def build(x, state):
        states = [state, -state][: 1 + (kind is layers.LSTM)] if has_state else None
        return kind(4, return_state=True, **options)(masked(x) if has_mask else x, initial_state=states)

    check("hoisted_recurrence", build, [(rows, 5, 3), (rows, 4)], reach, dynamic=dynamic)


def test_a_bidirectional_layer_in_a_nested_model():
    inner = keras.Sequential([layers.Bidirectional(layers.LSTM(3, return_sequences=True))])
    check("hoisted_recurrence", lambda x: inner(masked(x)), [(4, 5, 3)], "update", replaced=2)


def test_recurrent_input_dropout_draws_keras_s_masks():
    def make():
        model = keras.Sequential([keras.Input((3, 2)), layers.GRU(3, dropout=0.5), layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    x, y = classes()
    assert_like_keras(make, lambda: {"x": x.reshape(-1, 3, 2), "y": y}, [*GRAPH, "compile.rewrites=true", "run_dir=r"])
    assert summary("r")["effective"]["rewrites"] == ["hoisted_recurrence"]


def test_a_rewrite_that_falls_back_on_every_layer_is_not_recorded_as_having_run():
    model = classifier(layers.Reshape((4, 2)), layers.MaxPool1D(), layers.Flatten())  # after a tanh, not a ReLU
    fit(model, *classes(), overrides=[*GRAPH, "compile.rewrites=true", "run_dir=run"])
    assert (summary("run")["tuning"]["plan"]["rewrites"], summary("run")["effective"]["rewrites"]) == (
        ["pool_first"],
        [],
    )


@settings(max_examples=8)
@given(yes_no, st.sampled_from(["relu", "tanh"]), st.sampled_from(["valid", "same"]), st.sampled_from([1, 2]), yes_no)
def test_pooling(use_bias, activation, padding, stride, also_read):
    def build(x):
        x = layers.Conv2D(3, 2, use_bias=use_bias, activation=activation)(x)
        return [layers.MaxPool2D(2, stride, padding)(x), *[x] * also_read]

    check("pool_first", build, [(2, 6, 6, 2)], None, replaced=int(activation == "relu"))


@pytest.mark.parametrize("rate", [0.5, 0.1])
@pytest.mark.parametrize("reach", [None, "update", "step"])
@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_dropout_has_keras_s_masks(rate, reach, dtype):
    ours, theirs = (
        keras.Sequential([keras.Input((333,)), layers.Dropout(rate, seed=0, dtype=dtype)]) for _ in range(2)
    )
    plan, ones = Plan(xla_reach=reach, rewrites=("thrifty_dropout",)), tf.ones((301, 333))
    entry = Compiler(ours, plan).entry(lambda x, on: ours(x, training=on), "step")
    for training in (True, True, False):
        pair = [np.asarray(one, "float32") for one in (entry(ones, training), theirs(ones, training=training))]
        np.testing.assert_allclose(*pair, rtol=1e-6 if dtype == "float32" else 0.01)
    assert len(entry.compiler.rewritten["thrifty_dropout"]) == 1


CASES = {
    "fused_layer_norm": lambda x: layers.LayerNormalization()(x),
    "pool_first": lambda x: layers.MaxPool1D()(layers.Dense(4, "relu")(x)),
    "flat_dense": lambda x: layers.Dense(4, "gelu")(x),
    "fused_attention": lambda x: layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True),
    "hoisted_recurrence": lambda x: layers.GRU(3)(x),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_of_gradients(name):
    check(name, CASES[name], [(2, 3, 4)], None if name == "hoisted_recurrence" else "update", order=2)


@pytest.mark.parametrize(("precision", "reach"), [("mixed_bfloat16", "update"), ("bfloat16_products", "step")])
@pytest.mark.parametrize("name", CASES)
def test_in_bfloat16(name, precision, reach):
    if name == "fused_attention":  # which leaves a model under XLA alone
        precision, reach = "mixed_bfloat16", reach if reach == "update" else None
    check(name, CASES[name], [(2, 3, 4)], reach, precision=precision, tolerance=0.06)


def test_a_masked_lstm_in_bfloat16_on_several_lanes():
    def build(x):
        return layers.LSTM(4, return_sequences=True)(masked(x))

    check("hoisted_recurrence", build, [(17, 5, 3)], "update", precision="mixed_bfloat16", tolerance=0.06)


@pytest.mark.parametrize("units", [2, 9])
def test_weight_gradients_in_bfloat16_over_many_rows(units):
    check("flat_dense", layers.Dense(units), [(300, 5)], "step", precision="bfloat16_products", tolerance=0.02)


class Mine(layers.LayerNormalization):
    def call(self, inputs):
        return 2 * super().call(inputs)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Mine(), "subclass"),
        (layers.LayerNormalization(axis=[1, 2]), "more than the last axis"),
        (layers.BatchNormalization(renorm=True), "renorm"),
        (layers.BatchNormalization(axis=1), "channels last"),
        (layers.Conv1D(3, 1, lora_rank=2), "LoRA"),
        (layers.Dense(3, dtype="float64"), "not float32"),
        (layers.EinsumDense("abc,bcd->abd", (3, 2)), "no plain product"),
        (layers.LSTM(3, activation="relu"), "activations"),
        (layers.LSTM(3, recurrent_dropout=0.1), "recurrent_dropout"),
        (layers.GRU(3, reset_after=False), "reset_after"),
        (layers.Dropout(0.5, noise_shape=(None, 1, 4)), "noise_shape"),
    ],
)
def test_what_is_not_implemented_is_declined(layer, reason):
    model = keras.Sequential([keras.Input((3, 4)), layer])
    [match] = rewrites.survey(model, rewrites.Target("CPU"))
    assert reason in match.declined


def test_a_rewritten_run_records_its_rewrites_and_saves_plain_keras():
    def make():
        stack = [layers.Conv2D(3, 2), layers.BatchNormalization(), layers.ReLU(), layers.MaxPool2D(), layers.Flatten()]
        model = keras.Sequential([keras.Input((5, 5, 1)), *stack, layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    x, y = classes(20, 25)
    data = {"x": x.reshape(-1, 5, 5, 1), "y": y, "batch_size": 8}
    ours, _ = assert_like_keras(make, lambda: data, [*GRAPH, "compile.rewrites=true", "run_dir=run"])
    assert summary("run")["effective"]["rewrites"] == ["fused_batch_norm", "pool_first"]
    assert not any("call" in vars(layer) for layer in ours.layers)
    assert_same_weights(ours, keras.saving.load_model("run/model.keras"), 0)
