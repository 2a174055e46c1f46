"""Layers on our kernels give the outputs, gradients and state of the layers as Keras runs them."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers
from support import *
from test_rewrites import assert_passes_the_layer_check, check, masked

from trainer.compilation.compiler import Compiler
from trainer.compilation.plan import Plan
from trainer.compilation.rewrites.on_kernels.arithmetic import move_to_kernels
from trainer.compilation.rewrites.on_kernels.shortcuts import skip_fused_results
from trainer.config.schema import REWRITES
from trainer.engine.variables import preserved

yes_no = st.booleans()
on_kernels = functools.partial(check, reach=None, kernels=True)
IMAGE, SEQUENCE = (3, 7, 6, 4), (3, 9, 4)
LAYERS = {
    "conv2d": ("direct_convolution", lambda: layers.Conv2D(5, (3, 2), (2, 1), "same", activation="relu"), IMAGE),
    "winograd": ("direct_convolution", lambda: layers.Conv2D(17, 3, padding="same"), (4, 13, 12, 16)),
    "dilated": ("direct_convolution", lambda: layers.Conv2D(5, 2, dilation_rate=(2, 3), use_bias=False), IMAGE),
    "grouped": ("direct_convolution", lambda: layers.Conv2D(6, 3, groups=2, activation="silu"), IMAGE),
    "causal": ("direct_convolution", lambda: layers.Conv1D(3, 3, 1, "causal", dilation_rate=2), SEQUENCE),
    "strided 1d": ("direct_convolution", lambda: layers.Conv1D(3, 4, 2, "same", activation="softmax"), SEQUENCE),
    "depthwise": ("direct_convolution", lambda: layers.DepthwiseConv2D(3, 2, "same", activation="relu"), IMAGE),
    "depthwise 1d": ("direct_convolution", lambda: layers.DepthwiseConv1D(3), SEQUENCE),
    "multiplier": ("direct_convolution", lambda: layers.DepthwiseConv2D(2, 2, depth_multiplier=3), IMAGE),
    "separable multiplier": ("direct_convolution", lambda: layers.SeparableConv1D(5, 2, depth_multiplier=2), SEQUENCE),
    "output padding": ("direct_convolution", lambda: layers.Conv2DTranspose(3, (3, 4), 3, "same", (2, 1)), IMAGE),
    "output padding 1d": ("direct_convolution", lambda: layers.Conv1DTranspose(3, 2, 3, "valid", 1), SEQUENCE),
    "separable": ("direct_convolution", lambda: layers.SeparableConv2D(5, 3, padding="same"), IMAGE),
    "separable 1d": ("direct_convolution", lambda: layers.SeparableConv1D(5, 2, 2, activation="gelu"), SEQUENCE),
    "transposed": ("direct_convolution", lambda: layers.Conv2DTranspose(3, 4, 2, "same", activation="relu"), IMAGE),
    "transposed 1d": ("direct_convolution", lambda: layers.Conv1DTranspose(3, 2, 3), SEQUENCE),
    "dense": ("flat_dense", lambda: layers.Dense(5, "relu"), (3, 4)),
    "einsum": ("flat_dense", lambda: layers.EinsumDense("abc,cde->abde", (9, 2, 3), "gelu", "de"), SEQUENCE),
    "batch norm": ("fused_batch_norm", lambda: layers.BatchNormalization(momentum=0.7), IMAGE),
    "batch norm of rows": ("fused_batch_norm", lambda: layers.BatchNormalization(center=False, scale=False), (5, 4)),
    "frozen batch norm": ("fused_batch_norm", lambda: layers.BatchNormalization(trainable=False), SEQUENCE),
    "layer norm": ("fused_layer_norm", layers.LayerNormalization, SEQUENCE),
    "rms norm": ("fused_layer_norm", layers.RMSNormalization, SEQUENCE),
    "pooling": ("pool_first", lambda: layers.MaxPool2D(3, 2, "same"), IMAGE),
    "pooling 1d": ("pool_first", layers.MaxPool1D, SEQUENCE),
    "global pooling": ("pool_first", lambda: layers.GlobalMaxPool2D(keepdims=True), IMAGE),
    "global pooling 1d": ("pool_first", layers.GlobalMaxPool1D, SEQUENCE),
    "group norm": ("fused_group_norm", lambda: layers.GroupNormalization(2), IMAGE),
    "instance norm": ("fused_group_norm", lambda: layers.GroupNormalization(-1, 2, center=False), SEQUENCE),
    "group norm of rows": ("fused_group_norm", lambda: layers.GroupNormalization(2, scale=False), (3, 8)),
    "padding": ("direct_resampling", lambda: layers.ZeroPadding2D(((0, 1), (2, 3))), IMAGE),
    "upsampling": ("direct_resampling", lambda: layers.UpSampling2D((2, 3)), IMAGE),
    "bilinear": ("direct_resampling", lambda: layers.UpSampling2D((2, 3), interpolation="bilinear"), IMAGE),
    "averaging": ("direct_resampling", lambda: layers.AveragePooling2D((2, 3)), IMAGE),
    "global averaging": ("direct_resampling", layers.GlobalAveragePooling2D, IMAGE),
    "relu6": ("fused_activation", lambda: layers.ReLU(6.0), IMAGE),
    "leaky": ("fused_activation", lambda: layers.LeakyReLU(0.07), IMAGE),
    "relu with a slope": ("fused_activation", lambda: layers.ReLU(negative_slope=3), IMAGE),
    "silu": ("fused_activation", lambda: layers.Activation("silu"), (3, 4)),
    "lstm": ("hoisted_recurrence", lambda: layers.LSTM(5), SEQUENCE),
    "gru": ("hoisted_recurrence", lambda: layers.GRU(5, return_sequences=True), SEQUENCE),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("how", [{}, {"dynamic": True}, {"order": 2}], ids=["static", "any batch", "second order"])
def test_a_layer(name, how):
    rewrite, make, shape = LAYERS[name]
    if "order" in how and name == "grouped":
        pytest.skip("Keras itself has no such gradient on a CPU")
    on_kernels(rewrite, make(), [shape], **how)


@pytest.mark.parametrize(
    ("rewrite", "make"),
    [
        ("direct_convolution", lambda: layers.Conv1DTranspose(19, 3, 2)),
        ("direct_convolution", lambda: layers.SeparableConv1D(16, 3)),
        ("hoisted_recurrence", lambda: layers.GRU(16)),
    ],
    ids=["transposed", "separable", "gru"],
)
@pytest.mark.parametrize("how", [{}, {"dynamic": True}], ids=["static", "any batch"])
def test_a_layer_with_bfloat16_products(rewrite, make, how):
    on_kernels(rewrite, make(), [(3, 4, 17)], precision="bfloat16_products", tolerance=0.04, **how)


@settings(max_examples=12)
@given(
    st.sampled_from([layers.LSTM, layers.GRU, layers.SimpleRNN]),
    st.fixed_dictionaries(
        dict.fromkeys(["return_sequences", "go_backwards", "use_bias", "zero_output_for_mask"], yes_no)
    ),
    yes_no,
)
def test_recurrent_layers_with_masks_and_states(kind, options, has_mask):
    def build(x, state):
        states = [state, -state][: 1 + (kind is layers.LSTM)]
        return kind(3, return_state=True, **options)(masked(x) if has_mask else x, initial_state=states)

    on_kernels("hoisted_recurrence", build, [(5, 6, 4), (5, 3)])


@settings(max_examples=20)
@given(
    yes_no,
    st.sampled_from([None, "keys", "pairs"]),
    st.sampled_from([{}, {"order": 2}, {"dynamic": True}, {"training": False}]),
    yes_no,
    st.sampled_from([0.0, 0.3]),
)
def test_attention(causal, mask, how, grouped, dropout):
    def build(x, memory):
        allowed = x[:, :, :1] * keras.ops.transpose(memory[:, :, :1], (0, 2, 1)) > 0.5 if mask == "pairs" else None
        memory = masked(memory) if mask == "keys" else memory
        layer = layers.GroupQueryAttention(3, 4, 2, dropout) if grouped else layers.MultiHeadAttention(2, 3, 4, dropout)
        return layer(x, memory, attention_mask=allowed, use_causal_mask=causal)

    on_kernels("fused_attention", build, [(3, 5, 6), (3, 4, 6)], **how)


def test_attention_broadcasts_a_memory_that_turns_out_to_have_one_row():
    x, memory = keras.Input((5, 6)), keras.Input((4, 6))
    model = keras.Model([x, memory], layers.MultiHeadAttention(2, 3, dropout=0.1)(x, memory))
    data = [tf.random.stateless_normal(shape, (0, 0)) for shape in ((3, 5, 6), (1, 4, 6))]
    entry = Compiler(model, Plan(rewrites=("fused_attention",), kernels=True)).entry(lambda *given: model(list(given)))
    traced = entry.trace(tf.TensorSpec([None, 5, 6]), tf.TensorSpec([None, 4, 6]))
    np.testing.assert_allclose(traced(*data), model(data), atol=1e-5)
    assert ops_that_feed(traced.outputs) == ["Attention"]


@pytest.mark.parametrize("kernels", [False, True])
def test_batch_norm_passes_the_layer_check_on_inputs_whose_mean_is_zero_but_for_rounding(kernels):
    norms = [layers.BatchNormalization(), layers.Conv1D(9, 1, use_bias=False), layers.BatchNormalization()]
    model, data = keras.Sequential([keras.Input(SEQUENCE[1:]), *norms]), np.random.default_rng(0).normal(size=SEQUENCE)
    assert_passes_the_layer_check(model, Plan(rewrites=("fused_batch_norm",), kernels=kernels), data.astype("f"), 2)


def ops_that_feed(outputs):
    """Past the ops that tie a result to its gradient, which Grappler takes apart."""
    seen, pending = set(), list(outputs)
    while pending:
        tensor = pending.pop()
        inputs = [tensor.op.inputs[tensor.value_index]] if tensor.op.type == "IdentityN" else tensor.op.inputs
        pending += inputs if tensor.op not in seen or tensor.op.type == "IdentityN" else []
        seen.add(tensor.op)
    return sorted(op.type.removeprefix("Trainer") for op in seen if op.type.startswith("Trainer"))


@pytest.mark.parametrize(
    ("body", "activations"),
    [
        (lambda x, norm: layers.ReLU()(norm), 0),
        (lambda x, norm: layers.Activation("silu")(norm), 0),
        (lambda x, norm: layers.LeakyReLU(0.1)(norm), 0),
        (lambda x, norm: layers.ReLU(6.0)(layers.Add()([x, norm])), 1),
        (lambda x, norm: layers.ReLU()(norm) * norm, 1),
        (lambda x, norm: layers.ReLU()(norm + keras.ops.mean(x, 0, keepdims=True)), 2),
        (lambda x, norm: layers.MaxPool2D()(layers.Conv2D(3, 2, activation="relu")(norm)), 1),
        (lambda x, norm: layers.ReLU()(layers.GroupNormalization(2)(norm)), 0),
        (lambda x, norm: layers.Dropout(0.4)(layers.Dense(3, "gelu")(norm)), 2),
        (lambda x, norm: layers.Dropout(0.4)(layers.Activation("silu")(norm)), 2),
    ],
    ids=[
        "relu",
        "silu",
        "leaky",
        "residual",
        "used twice",
        "broadcast",
        "pooled",
        "group norm",
        "dropout",
        "all three",
    ],
)
def test_fused_layers_give_every_gradient_and_run_fewer_passes(body, activations):
    x, data = keras.Input(IMAGE[1:]), tf.constant(np.random.default_rng(0).normal(size=IMAGE), tf.float32)
    model = keras.Model(x, body(x, layers.BatchNormalization()(x)))

    def gradients(data):
        with tf.GradientTape() as tape:
            tape.watch(data)
            loss = tf.reduce_sum(tf.sin(model(data, training=True)))
        return [loss, *tape.gradient(loss, [data, *(weight.value for weight in model.trainable_weights)])]

    entry = Compiler(model, Plan(rewrites=REWRITES, kernels=True)).entry(gradients)
    with preserved(model.non_trainable_variables):
        expected = gradients(data)
    for ours, theirs in zip(entry(data), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert ops_that_feed(entry.trace(data).outputs).count("Activation") == activations


@pytest.mark.parametrize("rows", [(3, 3), (1, 3), (3, 1)], ids=["alike", "norm broadcast", "residual broadcast"])
def test_a_residual_is_fused_whatever_the_batch_size_turns_out_to_be(rows):
    x, shortcut = keras.Input(IMAGE[1:]), keras.Input(IMAGE[1:])
    model = keras.Model([x, shortcut], layers.ReLU()(shortcut + layers.BatchNormalization()(x)))
    data = [tf.random.stateless_normal((count, *IMAGE[1:]), (seed, 0)) for seed, count in enumerate(rows)]

    def gradients(*data):
        with tf.GradientTape() as tape:
            tape.watch(data)
            loss = tf.reduce_sum(tf.sin(model(list(data), training=True)))
        found = [loss, *tape.gradient(loss, data)]
        if not tf.executing_eagerly():
            skip_fused_results(loss.graph)
        return found

    entry = Compiler(model, Plan(rewrites=REWRITES, kernels=True)).entry(gradients)
    traced = entry.trace(*[tf.TensorSpec([None, *IMAGE[1:]])] * 2)
    for ours, theirs in zip(traced(*data), gradients(*data), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert ops_that_feed(traced.outputs) == ["Activation", "BatchNorm", "BatchNormGradient", "Moments"]


def test_large_sums_of_one_shape_move_to_kernels():
    def sums(*terms):
        found = [tf.add_n(terms[:4]), terms[0] + terms[1], terms[0] + terms[4], terms[4] + terms[4]]
        results = [tf.identity(one) for one in found]
        if not tf.executing_eagerly():
            move_to_kernels(tf.compat.v1.get_default_graph())
        return results

    terms = [tf.random.stateless_normal([300, 200] if seed < 4 else [200], (seed, 0)) for seed in range(5)]
    traced = tf.function(sums, autograph=False).get_concrete_function(*terms)
    for ours, theirs in zip(traced(*terms), sums(*terms), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert [len(ops_that_feed([one])) for one in traced.outputs] == [2, 1, 0, 0]


@pytest.mark.parametrize(
    ("shape", "moves"),
    [
        *(((4, 20, 21, 22), True), ((4, 1, 1, 22), True), ((4, 20, 1, 22), True), ((22,), True), ((1, 1, 22), True)),
        *(((21, 22), False), ((4, 1, 21, 22), False), ((4, 20, 21, 1), False), ((), False), ((3, 1, 1, 1, 22), False)),
    ],
)
def test_large_products_with_a_factor_for_each_channel_move_to_kernels(shape, moves):
    def products(x, factors):
        results = [tf.identity(x * factors), tf.identity(factors * x)]
        move_to_kernels(tf.compat.v1.get_default_graph())
        return results

    x, factors = (tf.random.stateless_normal(one, (len(one), 0)) for one in ((4, 20, 21, 22), shape))
    traced = tf.function(products, autograph=False).get_concrete_function(x, factors)
    for result, output in zip(traced(x, factors), traced.outputs, strict=True):
        np.testing.assert_array_equal(result, x.numpy() * factors.numpy())
        assert ops_that_feed([output]) == ["Multiply"] * moves


def test_kernels_are_named_after_their_layer_in_both_passes():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, name="hidden")], name="net")

    def gradients(data):
        with tf.GradientTape() as tape:
            outputs = model(data)
        return tape.gradient(outputs, model.trainable_weights)

    graph = Compiler(model, Plan(rewrites=REWRITES, kernels=True)).entry(gradients).trace(tf.zeros([2, 4])).graph
    scopes = {op.name.rpartition("/")[0] for op in graph.get_operations() if op.type.startswith("Trainer")}
    assert scopes == {"net/hidden", "gradient_tape/net/hidden"}


def test_a_tape_that_starts_between_two_fused_layers_gets_its_gradient():
    model = keras.Sequential([keras.Input((4,)), layers.BatchNormalization(), layers.ReLU()])

    def gradient(data):
        between = model.layers[0](data, training=True)
        with tf.GradientTape() as tape:
            tape.watch(between)
            outputs = model.layers[1](between)
        return tape.gradient(outputs, between)

    data = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
    found = Compiler(model, Plan(rewrites=REWRITES, kernels=True)).entry(gradient)(tf.constant(data))
    np.testing.assert_array_equal(found, data > data.mean(0))
