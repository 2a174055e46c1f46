"""trainer/internals is the only place that reaches into other libraries. These fail when that ground shifts."""

import inspect

import keras
import pytest
import tensorflow as tf
from keras import layers
from support import *

from trainer.compilation.rewrites import attention
from trainer.internals import keras_private, tf_private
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
    mean, square = keras_private.adam_moments(model.optimizer, model.weights[3].value)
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
