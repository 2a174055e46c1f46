"""trainer/private.py is the only place that reaches into Keras and TensorFlow. These fail when that ground shifts."""

import ast
import inspect

import keras
import tensorflow as tf
from keras import layers
from support import *

from trainer import private
from trainer.compilation.rewrites import attention

SOURCES = sorted((REPOSITORY / "trainer").rglob("*.py"))
# Imports run downwards only: each package may use those of later rows.
LAYERS = [
    {"__main__"},
    {"cli", "__init__"},
    {"api", "inference"},
    {"run", "configured"},
    {"reports"},
    {"tuning"},
    {"job", "storage", "startup"},
    {"engine"},
    {"compilation", "models", "feeds"},
    {"data"},
    {"devices"},
    {"config", "private"},
    {"errors", "patching"},
]


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_nothing_else_is_private():
    for file in (file for file in SOURCES if file.name != "private.py"):
        assert not [name for name in imported(file) if name.startswith(("keras.src", "tensorflow."))], file
        attributes = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Attribute)]
        foreign = [
            ast.unparse(node)
            for node in attributes
            if node.attr[0] == "_" != node.attr[1] and ast.unparse(node.value) != "self"
        ]
        assert [name for name in foreign if not name.endswith(("._replace", "os._exit"))] == [], file


def test_imports_run_downwards():
    depth = {name: number for number, row in enumerate(LAYERS) for name in row}
    for file in SOURCES:
        own = file.relative_to(REPOSITORY / "trainer").parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imported(file) if name.startswith("trainer.")} - {own}
        assert [name for name in used if depth[name] <= depth[own]] == [], file


def test_a_variable_can_stand_for_another_also_to_its_optimizer():
    model = line(keras.optimizers.SGD(1.0, momentum=0.5))
    model.optimizer.build(model.weights)
    stand_in = tf.Variable([[5.0]])
    with private.substituted([(model.weights[0], stand_in)], [model.optimizer]):
        model.optimizer.apply([tf.ones((1, 1))], model.weights)
    assert (stand_in.numpy().item(), slope(model)) == (4, 0)


def test_losses_pass_through_the_intercept():
    seen = []
    with private.reducing_losses(lambda value, *rest: seen.append(rest) or value * 2):
        assert keras.losses.MeanSquaredError("sum")(column(0, 0), column(1, 2)) == 10
    assert seen == [(None, None, "sum")]
    assert private.masked_weights(tf.constant([2.0, 3.0]), tf.constant([True, False])).numpy().tolist() == [2, 0]


def test_what_a_model_holds():
    inner = keras.Sequential([layers.Dense(2, name="last")])
    inputs = keras.Input((2,))
    model = keras.Model(inputs, [inner(layers.Dropout(0.1)(inputs)), layers.Softmax(name="soft")(inputs)])
    model.compile("sgd", ["mse", "mae"])
    model.test_on_batch(column(1, 1).T, [column(1, 1).T] * 2)
    assert [layer.name for layer in private.output_layers(model)] == ["last", "soft"]
    assert inner.layers[0] in private.layers_of(model)
    assert len(private.losses_of(model)) == len(private.output_loss_trackers(model)) == 2
    assert private.loss_tracker(model).name == "loss"
    assert private.compile_arguments(model)["loss"] == ["mse", "mae"]
    assert private.strategy_of(model) is private.restored_epoch(model) is None
    assert [private.is_seed(variable) for variable in (*model.variables, private.global_seed_state())].count(True) == 2
    assert private.is_activated(keras.activations.sigmoid(tf.ones(1)))
    assert private.batch_counter(model.optimizer).dtype == "int64"
    with private.with_policy(inner.layers[0], "mixed_bfloat16"):
        assert inner(tf.ones((1, 2))).dtype == tf.bfloat16


def test_the_attention_core_has_the_arguments_that_its_rewrite_takes():
    theirs = inspect.signature(getattr(layers.MultiHeadAttention, private.ATTENTION_CORE)).parameters
    assert list(theirs)[1:] == list(inspect.signature(attention.core).parameters)[3:]


def test_tensorflow_s_state():
    assert private.tensorflow_started()
    assert private.device_memory("CPU:0") > 0
    assert not private.tape_is_recording()
    with tf.GradientTape():
        assert private.tape_is_recording()
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        with private.outside_strategy_scope():
            assert not tf.distribute.has_strategy()
            assert not isinstance(tf.Variable(0.0), tf.distribute.DistributedValues)
        assert tf.distribute.has_strategy()
    assert private.profiles_batches(keras.callbacks.TensorBoard("board")) is False


def test_a_dealer_gives_each_hand_its_turn():
    _dealer, hands = private.dealt(tf.data.Dataset.range(5), 2)
    assert [[int(next(hand)) for hand in hands] for _ in range(2)] == [[0, 1], [2, 3]]


def test_weights_can_be_made_without_running_the_model():
    model = keras.Sequential([layers.Dense(2)])
    private.build_symbolically(model, tf.ones((4, 3)), training=False)
    assert model.get_weights()[0].shape == (3, 2)


def test_the_barrier_reaches_xla():
    function = tf.function(private.xla_barrier, jit_compile=True)
    assert "opt-barrier" in function.experimental_get_compiler_ir(tf.ones(2))("hlo")


def test_an_adapter_shuffles_by_the_epoch_that_it_is_given():
    class Numbers(keras.utils.PyDataset):
        num_batches = 20

        def __getitem__(self, index):
            return (column(index),)

    def order(epoch):
        adapter = private.data_adapter(Numbers(), shuffle=True)
        private.start_adapter_at(adapter, epoch)
        return [batch[0].item() for batch in adapter.get_numpy_iterator()]

    assert order(3) == order(3) != order(4)
