"""trainer/internals is the only place that reaches into other libraries. These fail when that ground shifts."""

import importlib
import inspect
import os
import subprocess
import sys

import keras
import keras_hub
import pytest
import tensorflow as tf
from keras import layers
from support import *

from trainer.compilation.rewrites import attention
from trainer.internals import hub_private, keras_private, tf_private
from trainer.internals.patching import patched


def test_patching_refuses_an_attribute_that_does_not_exist_and_puts_back_one_that_does():
    layer = layers.Dense(2)
    with pytest.raises(AttributeError, match="no attribute unit to"), patched(layer, use_bias=False, unit=3):
        pass
    with patched(layer, units=3, call=len):
        assert (layer.units, layer.call) == (3, len)
    assert (layer.units, layer.use_bias, "call" in vars(layer)) == (2, True, False)


def test_a_metric_keeps_its_function_where_autograph_looks():
    assert getattr(keras.metrics.MeanMetricWrapper(len), keras_private.METRIC_FUNCTION) is len


def test_a_variable_can_stand_for_another_also_to_its_optimizer():
    model = line(keras.optimizers.SGD(1.0, momentum=0.5))
    model.optimizer.build(model.weights)
    stand_in = tf.Variable([[5.0]])
    with keras_private.substituted([(model.weights[0], stand_in)], [model.optimizer]):
        model.optimizer.apply([tf.ones((1, 1))], model.weights)
    assert (stand_in.numpy().item(), slope(model)) == (4, 0)


def test_losses_pass_through_the_intercept():
    seen = []
    with keras_private.reducing_losses(lambda value, *rest: seen.append(rest) or value * 2):
        assert keras.losses.MeanSquaredError("sum")(column(0, 0), column(1, 2)) == 10
    assert seen == [(None, None, "sum")]
    assert keras_private.masked_weights(tf.constant([2.0, 3.0]), tf.constant([True, False])).numpy().tolist() == [2, 0]


def test_what_a_model_holds():
    inner = keras.Sequential([layers.Dense(2, name="last")])
    inputs = keras.Input((2,))
    model = keras.Model(inputs, [inner(layers.Dropout(0.1)(inputs)), layers.Softmax(name="soft")(inputs)])
    model.compile("sgd", ["mse", "mae"])
    model.test_on_batch(column(1, 1).T, [column(1, 1).T] * 2)
    assert [layer.name for layer in keras_private.output_layers(model)] == ["last", "soft"]
    assert inner.layers[0] in keras_private.layers_of(model)
    assert len(keras_private.losses_of(model)) == len(keras_private.output_loss_trackers(model)) == 2
    assert keras_private.loss_tracker(model).name == "loss"
    assert keras_private.compile_arguments(model)["loss"] == ["mse", "mae"]
    assert keras_private.strategy_of(model) is keras_private.restored_epoch(model) is None
    assert [
        keras_private.is_seed(variable) for variable in (*model.variables, keras_private.global_seed_state())
    ].count(True) == 2
    assert keras_private.is_activated(keras.activations.sigmoid(tf.ones(1)))
    assert keras_private.batch_counter(model.optimizer).dtype == "int64"
    with keras_private.with_policy(inner.layers[0], "mixed_bfloat16"):
        assert inner(tf.ones((1, 2))).dtype == tf.bfloat16


@pytest.mark.parametrize("kind", attention.KINDS)
def test_the_attention_core_has_the_arguments_that_its_rewrite_reads(kind):
    theirs = set(inspect.signature(getattr(kind, keras_private.ATTENTION_CORE)).parameters)
    scores = {"return_attention_scores"} if kind is layers.MultiHeadAttention else set()
    assert theirs == {"self", "query", "key", "value", "attention_mask", "training", "use_causal_mask"} | scores


@pytest.mark.parametrize("asked", [False, True])
def test_grouped_attention_notes_whether_its_scores_are_wanted(asked):
    layer = layers.GroupQueryAttention(2, 2, 1)
    layer(tf.ones([1, 3, 4]), tf.ones([1, 3, 4]), return_attention_scores=asked)
    assert keras_private.wants_attention_scores(layer, {}) == asked


def test_what_attention_and_a_dense_layer_keep_to_themselves():
    for layer in (layers.MultiHeadAttention(2, 4, dropout=0.25), layers.GroupQueryAttention(4, 2, 1, dropout=0.25)):
        layer.build((1, 3, 6), (1, 3, 6))
        scale, softmax, dropout = keras_private.attention_parts(layer)
        assert (scale, type(softmax), type(dropout), dropout.rate) == (0.5, layers.Softmax, layers.Dropout, 0.25)
    for layer in (layers.Dense(2), layers.EinsumDense("ab,bc->ac", 2)):
        layer.build((1, 3))
        kernel = layer.kernel
        layer.enable_lora(1)
        assert keras_private.own_kernel(layer) is kernel is not layer.kernel


def test_a_seed_is_the_one_that_keras_would_draw_with():
    ours = tf.random.stateless_uniform([3], keras_private.next_seed(keras.random.SeedGenerator(5)))
    np.testing.assert_array_equal(ours, keras.random.uniform([3], seed=keras.random.SeedGenerator(5)))


def test_keras_s_ops_end_in_the_functions_that_are_hooked():
    x, ops, nn, numpy = tf.ones([1, 2, 2, 2]), keras.ops, keras_private.backend_nn, keras_private.backend_numpy
    for module, name, call in (
        (nn, "dot_product_attention", lambda: ops.dot_product_attention(x, x, x)),
        (nn, "gelu", lambda: keras.activations.gelu(x)),
        (nn, "silu", lambda: ops.swish(x)),
        (numpy, "einsum", lambda: ops.einsum("abcd->a", x)),
        (numpy, "matmul", lambda: ops.matmul(x, x)),
        (numpy, "argmax", lambda: ops.argmax(x)),
    ):
        with patched(module, **{name: lambda *_, **__: "ours"}):
            assert call() == "ours", name


def test_a_mask_is_where_keras_s_layers_put_and_find_it():
    mask = keras_private.mask_of(layers.Embedding(3, 1, mask_zero=True)(tf.constant([[1, 0]])))
    keras_private.set_mask(x := tf.constant([[[2.0], [4.0]]]), mask)
    assert (mask.numpy().tolist(), layers.GlobalAveragePooling1D()(x).numpy().item()) == ([[True, False]], 2)


def test_a_call_s_scopes_can_be_entered_again():
    class Noting(layers.Layer):
        def build(self, shape):
            self.weight, self.dropout = self.add_weight(()), layers.Dropout(0.5)

        def call(self, x):
            self.scopes = keras_private.call_scopes()
            return x

        def state(self):
            drops = not self.dropout(tf.ones(64)).numpy().all()
            return drops, self.weight.value.dtype, keras_private.uncast(self.weight).dtype

    layer = Noting(dtype="mixed_bfloat16")
    layer(tf.ones(1), training=True)
    with layer.scopes():
        assert layer.state() == (True, tf.bfloat16, tf.float32)
    assert layer.state() == (False, tf.float32, tf.float32)


def hub_class(name):
    module, _, kind = name.rpartition(".")
    return getattr(importlib.import_module(f"keras_hub.src.{module}"), kind)


@pytest.mark.parametrize("name", [hub_private.ROTARY, *hub_private.ATTENTIONS, *hub_private.RMS_NORMS])
def test_keras_hub_has_each_class_where_it_is_looked_for(name):
    assert hub_private.name_of(hub_class(name)) == name


@pytest.mark.parametrize("name", hub_private.RMS_NORMS)
def test_what_each_rms_norm_adds_to_its_scale(name):
    layer = hub_class(name)()
    layer.build((1, 4))
    layer.scale.assign(tf.fill([4], 2.0))
    np.testing.assert_allclose(layer(tf.ones([1, 4])), 2 + hub_private.scale_offset(layer), rtol=1e-4)


def test_a_rotation_is_given_its_cosines_and_sines():
    layer = keras_hub.layers.RotaryEmbedding()
    with patched(layer, **{hub_private.ROTATION: lambda x, cos, sin: tf.concat([cos, sin], -1)}):
        tables = layer(tf.zeros([1, 2, 1, 2]))
    np.testing.assert_allclose(tables[0, 1, 0], np.repeat([np.cos(1), np.sin(1)], 2), rtol=1e-5)


def test_gpt_2_s_activation_is_known_by_its_name():
    activation = keras_hub.models.GPT2Backbone(5, 1, 1, 2, 2).transformer_layers[0].activation
    x = tf.range(-2.0, 3.0)
    assert hub_private.is_gelu_by_tanh(activation)
    np.testing.assert_allclose(activation(x), tf.nn.gelu(x, approximate=True), rtol=1e-6)


WINDOW = {"use_sliding_window_attention": True, "sliding_window_size": 2}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (hub_private.ATTENTIONS[0], {}),
        (hub_private.ATTENTIONS[1], WINDOW),
        (hub_private.ATTENTIONS[2], {"head_dim": 3, "logit_soft_cap": 0.5, **WINDOW}),
        (hub_private.ATTENTIONS[2], {"head_dim": 3, "query_head_dim_normalize": False}),
    ],
    ids=["llama", "qwen", "gemma 2", "gemma"],
)
def test_keras_hub_s_attention_follows_from_what_is_read_of_it(name, options):
    layer = hub_class(name)(num_query_heads=2, num_key_value_heads=2, **options)
    layer.build((1, 5, 8))
    depth, causal = options.get("head_dim", 4), tf.constant(np.tri(5, dtype=bool)[None])
    query, key, value = tf.unstack(tf.random.stateless_normal([3, 1, 5, 2, depth], [0, 0]))
    scores = tf.einsum("bqhd,bkhd->bhqk", query, key) * hub_private.attention_scale(layer)
    if cap := hub_private.attention_cap(layer):
        scores = cap * tf.tanh(scores / cap)
    allowed = hub_private.attention_mask(layer, {"attention_mask": causal})
    expected = tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(tf.where(allowed, scores, -1e9)), value)
    core = getattr(layer, keras_private.ATTENTION_CORE)
    np.testing.assert_allclose(core(query, key, value, attention_mask=causal), expected, atol=1e-5)
    assert list(inspect.signature(core).parameters)[3:] in (
        ["attention_mask"],
        ["attention_mask", "cache_update_index"],
        ["attention_mask", "training", "cache_update_index"],
    )


def test_gemma_s_attention_keeps_its_dropout_where_it_is_looked_for():
    layer = hub_class(hub_private.ATTENTIONS[2])(3, 2, 2, dropout=0.25)
    layer.build((1, 5, 8))
    assert layer.dropout_layer.rate == 0.25


def test_tensorflow_s_state():
    assert tf_private.tensorflow_started()
    assert tf_private.device_memory("CPU:0") > 0
    assert not tf_private.tape_is_recording()
    with tf.GradientTape():
        assert tf_private.tape_is_recording()
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        with tf_private.outside_strategy_scope():
            assert not tf.distribute.has_strategy()
            assert not isinstance(tf.Variable(0.0), tf.distribute.DistributedValues)
        assert tf.distribute.has_strategy()
    assert keras_private.profiles_batches(keras.callbacks.TensorBoard("board")) is False


def test_a_dealer_gives_each_hand_its_turn():
    _dealer, hands = tf_private.dealt(tf.data.Dataset.range(5), 2)
    assert [[int(next(hand)) for hand in hands] for _ in range(2)] == [[0, 1], [2, 3]]


def test_adam_s_moments_are_found_by_their_weight():
    model = classifier(optimizer=keras.optimizers.Adam(beta_1=0.5, beta_2=0.75))
    model.optimizer.apply([tf.fill(one.shape, 2.0 * n) for n, one in enumerate(model.weights)], model.weights)
    mean, square = keras_private.moments(model.optimizer, model.weights[3].value)
    assert (mean.numpy().tolist(), square.numpy().tolist()) == ([3] * 3, [9] * 3)


def test_keras_s_fit_can_be_replaced_for_one_who_holds_it_already():
    model, held = line("sgd"), keras.Model.fit
    with keras_private.body_replaced("fit", lambda body: lambda *_: "ours"):
        assert held(model) == "ours"
    assert keras_private.is_stock(model, "fit")
    assert held(model, column(1), column(0), verbose=0).history == {"loss": [0]}
    same_data, asked = keras_private.evaluate_arguments(model, (1, 2), {keras_private.SAME_DATA: True})
    assert (same_data, asked["y"], asked["steps"], keras_private.metrics_as_list(model, {"loss": 3})) == (
        True,
        2,
        None,
        3,
    )


def test_what_an_optimizer_and_a_layer_keep_to_themselves():
    model = classifier(optimizer=keras.optimizers.AdamW(0.5))
    model.optimizer.exclude_from_weight_decay(model.weights[2:3], ["bias"])
    assert keras_private.decay_exclusions(model.optimizer, model.weights) == [["bias"], [2]]
    assert keras_private.learning_rate_source(model.optimizer).numpy() == 0.5
    keras_private.set_trainable(model.layers[0], False)
    assert (model.layers[0].trainable, len(model.trainable_weights)) == (False, 2)
    assert seeded(keras_private.global_seed, 7) == 7


def test_constants_and_static_shapes_are_folded():
    graph = tf_private.graph_of(lambda x: [tf.reduce_all(tf.shape(x) < 3), tf.reduce_all(x < 3)], tf.TensorSpec([2, 3]))
    assert [tf_private.folded(op.outputs[0]) for op in graph.get_operations() if op.type == "All"] == [False, None]


def test_a_graph_shows_its_branches_and_variables_and_a_dataset_its_stages():
    table = tf.Variable(tf.zeros([5, 2]))
    graph = tf_private.graph_of(lambda x: tf.cond(x > 0, lambda: tf.exp(table), lambda: table * 2), tf.TensorSpec([]))
    [branching] = [op for op in graph.get_operations() if op.type == "If"]
    assert "Exp" in [op.type for one in tf_private.called_graphs(branching) for op in one.get_operations()]
    assert tf_private.variable_shape(branching.inputs[1]) == (5, 2)
    arguments, [function], [read] = tf_private.dataset_parts(tf.data.Dataset.range(3).take(2).map(tf.square))
    assert "Square" in [op.type for op in function.get_operations()]
    assert (int(tf_private.dataset_parts(read)[0]["count"]), "map_func" in arguments) == (2, True)


def test_the_barrier_reaches_xla():
    function = tf.function(tf_private.xla_barrier, jit_compile=True)
    assert "opt-barrier" in function.experimental_get_compiler_ir(tf.ones(2))("hlo")


def test_an_adapter_shuffles_by_the_epoch_that_it_is_given():
    class Numbers(keras.utils.PyDataset):
        num_batches = 20

        def __getitem__(self, index):
            return (column(index),)

    def order(epoch):
        adapter = keras_private.data_adapter(Numbers(), shuffle=True)
        keras_private.start_adapter_at(adapter, epoch)
        return [batch[0].item() for batch in adapter.get_numpy_iterator()]

    assert order(3) == order(3) != order(4)


def test_the_command_line_loads_what_keras_rarely_uses_only_when_it_is_used():
    script = """
import sys
from trainer.cli import quiet
from trainer.internals.late_imports import RARELY_USED
quiet.load_tensorflow()
assert not set(RARELY_USED) & set(sys.modules)
import keras, numpy as np
keras.visualization.plot_image_gallery(np.zeros((2, 4, 4, 3)), path="gallery.png")
import scipy.signal
assert keras.src.utils.audio_dataset_utils.signal.resample is scipy.signal.resample
"""
    fresh = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    subprocess.run([sys.executable, "-c", script], env=fresh, check=True)
    assert Path("gallery.png").read_bytes().startswith(b"\x89PNG")
