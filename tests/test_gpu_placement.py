"""Which stand-in GPU holds what, and how much of its memory that takes."""

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from keras import layers
from support import *

from trainer.compilation.plan import Plan
from trainer.devices import watchdog
from trainer.feeds import ArrayFeed, StreamFeed
from trainer.tuning.checking import Checker
from trainer.tuning.layer_check import check_layers
from trainer.tuning.trials import Trial


def peak_mb(gpu=0):
    return tf.config.experimental.get_memory_info(f"GPU:{gpu}")["peak"] / 2**20


def on_cpu(make, arguments):
    with tf.device("CPU:0"):
        model = seeded(make)
        model.fit(**arguments, shuffle=False, verbose=0)
    return model


@pytest.mark.gpus(2, megabytes=32)
@pytest.mark.parametrize("gpus", [1, 2])
def test_arrays_larger_than_the_gpu_stream(gpus, cli):
    def make():
        model = keras.Sequential([keras.Input((2048,)), layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    x, y = classes(6400, 2048)  # 50 MB
    more = {"batch_size": 64, "validation_split": 0.2, "class_weight": {0: 2.0}}
    expected = on_cpu(make, {"x": x, "y": y, **more})
    with tf.device("CPU:0"):
        tensor = tf.constant(x)
    for number, data in enumerate((x, tensor)):
        model = seeded(make)
        fit(model, data, y, **more, overrides=[*XLA, *mirrored(gpus), f"run_dir=run{number}"])
        assert_same_weights(model, expected)
    np.savez("large.npz", x=x, y=y)
    cli("data=npz", "data.path=large.npz", "model.widths=[4]", *mirrored(gpus), "train.epochs=1", "run_dir=run")
    cli("evaluate", "run")
    cli("predict", "run")
    assert peak_mb() < 16


@pytest.mark.gpus(1, megabytes=32)
def test_arrays_are_resident_below_a_tenth_of_memory_and_train_alike():
    found = []
    for width in (1, 800):  # 3.2 MB
        x, y = classes(1050, width)
        model = seeded(lambda: keras.Sequential([layers.Lambda(lambda row: row[:, :1]), layers.Dense(1)]))
        model.compile("sgd", "mse")
        x[:, 0] = np.linspace(0, 1, len(x))
        fit(model, x, x[:, 0], batch_size=100, epochs=2, shuffle=True, overrides=[*XLA, "seed=1"])
        found.append((type(prepared(model, data=(x, y))[1].feed), slope(model)))
    assert found == [(ArrayFeed, found[0][1]), (StreamFeed, pytest.approx(found[0][1]))]


@pytest.mark.gpus(2)
def test_the_second_gpu_alone_is_visible():
    tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[1], "GPU")
    x, y = classes()
    assert_like_keras(classifier, lambda: {"x": x, "y": y}, [*XLA, "run_dir=run"])
    assert summary("run")["devices"] == ["GPU:0"]


def variables_in_the_step(model):
    [program] = [one for one in vars(model)["_trainer_session"]._programs.values() if one.step.training]
    regions = [one for region in program.step._run_whole for one in region._list_all_concrete_functions()]
    return {variable.device[-5:] for region in regions for variable in region.variables}


@pytest.mark.gpus(2)
def test_a_model_trains_where_the_user_put_it():
    import standin

    x, y = classes(800)
    arguments = {"x": x, "y": y, "batch_size": 8, "epochs": 2, "validation_data": (x[:16], y[:16])}
    expected = on_cpu(classifier, arguments)
    for home in ("GPU:1", "CPU:0"):
        with tf.device(home):
            model = seeded(classifier)
        # Compiled outside the scope, so that its counters and metrics are on GPU:0.
        model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
        before = standin.traffic()["copies between devices"]
        history = fit(model, **arguments, overrides=[*XLA, f"run_dir={home[:3]}"])
        assert standin.traffic()["copies between devices"] - before < 200  # fewer than there are steps
        assert summary(home[:3])["devices"] == [home]
        assert variables_in_the_step(model) == {home}
        assert int(model.optimizer.iterations) == 200
        assert_same_history(history, expected.history.history)
        assert_same_weights(model, expected)


@pytest.mark.gpus(2)
def test_an_unbuilt_model_follows_the_scope_and_a_named_device_wins():
    def make():
        model = keras.Sequential([layers.Dense(3, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    x, y = classes()
    expected, model = on_cpu(make, {"x": x, "y": y}), seeded(make)
    with tf.device("GPU:1"):
        fit(model, x, y, overrides=XLA)
    assert variables_in_the_step(model) == {"GPU:1"}
    assert_same_weights(model, expected)
    ours, _ = assert_like_keras(classifier, lambda: {"x": x, "y": y}, [*XLA, "distribute.device=cpu"])
    assert variables_in_the_step(ours) == {"CPU:0"}


@pytest.mark.gpus(1)
def test_a_table_that_was_put_on_the_host_stays_there():
    def make():
        with tf.device("CPU:0"):
            table = layers.Embedding(9, 2)
            table.build()
        model = keras.Sequential([keras.Input((6,), dtype="int32"), table, layers.Flatten(), layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        return model

    data = {"x": np.arange(240).reshape(40, 6) % 9, "y": classes()[1]}
    ours, _ = assert_like_keras(make, lambda: data, [])
    assert [weight.value.device[-5:] for weight in ours.weights] == ["CPU:0", "GPU:0", "GPU:0"]
    with pytest.raises(trainer.BadInput, match="weights are on several devices"):
        fit(make(), **data, overrides=XLA)


@pytest.mark.gpus(3)
def test_gpus_that_are_not_listed_stay_free_and_idle_ones_are_named(cli):
    cli(*mirrored(2), "distribute.devices=[1,2]", "model.widths=[2048]", *XLA, "train.steps=3", "run_dir=run")
    assert summary("run")["devices"] == ["GPU:1", "GPU:2"]
    assert peak_mb(0) < 0.1 < 1 < peak_mb(2)
    assert "2 more GPUs sit idle; distribute=mirrored uses them" in cli("train.steps=1").out


@pytest.mark.gpus(4)
def test_hierarchical_copy_needs_an_even_number_of_gpus():
    x, y = classes()
    overrides = [*XLA, *mirrored(4, "hierarchical_copy")]
    assert_like_keras(classifier, lambda: {"x": x, "y": y}, overrides)
    with pytest.raises(trainer.BadInput, match="even number"):
        fit(classifier(), x, y, overrides=[*overrides, "distribute.devices=[0,1,2]"])
    with tf.distribute.MirroredStrategy(["GPU:0", "GPU:1", "GPU:2"], tf.distribute.HierarchicalCopyAllReduce()).scope():
        model = classifier()
    with pytest.raises(trainer.BadInput, match="loses a replica's gradient"):
        fit(model, x, y)


class Hungry(layers.Layer):
    """Takes `megabytes` for each row when it runs eagerly, as an unfused pass would, and nothing when it is traced."""

    def __init__(self, megabytes):
        super().__init__()
        self.megabytes = megabytes

    def call(self, x):
        return x + tf.reduce_sum(tf.zeros([len(x), self.megabytes * 2**18])) if tf.executing_eagerly() else x


@pytest.mark.gpus(1, megabytes=64)
@pytest.mark.parametrize("built", [True, False])
def test_building_and_checking_take_a_few_rows(built):
    model = keras.Sequential([*[keras.Input((6,))] * built, layers.Dense(4), Hungry(10), layers.LayerNormalization()])
    model.compile("sgd", "mse")
    _, ready = prepared(model, data=(classes(256)[0], np.zeros((256, 4))), batch_size=256)
    assert ready.session.probe.graph
    assert peak_mb() < 48
    assert check_layers(ready, Plan(xla_reach="step", rewrites=("fused_layer_norm",))) == []
    assert len(ready.session.checked - ready.session.unfit.keys()) == 1
    trial = Trial(Plan(xla_reach="step"))
    Checker(ready).check(trial, Plan())
    assert trial.deviation < 1e-4


@pytest.mark.gpus(1)
def test_a_model_that_needs_whole_batches_is_built_on_one():
    class PerRow(layers.Layer):
        def build(self, shape):
            self.offsets = self.add_weight(shape=shape)

        def call(self, x):
            return x + self.offsets

    def make():
        class Model(keras.Model):
            def __init__(self):
                super().__init__()
                self.offset = PerRow()

            def call(self, x):
                return self.offset(x)

        model = Model()
        model.compile("sgd", "mse")
        return model

    x, _ = classes()
    assert_like_keras(make, lambda: {"x": x, "y": -x, "batch_size": 8}, XLA)


@pytest.mark.gpus(2)
def test_a_ring_leaves_no_thread_behind():
    counts = []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: counts.append(psutil.Process().num_threads()))
    fit(classifier(), *classes(600), batch_size=2, epochs=10, callbacks=[note], overrides=[*XLA, *mirrored(2, "ring")])
    assert counts[-1] <= counts[0] + SPARE_THREADS


@pytest.mark.gpus(2)
def test_an_all_reduce_that_never_ends_stops_the_run():
    devices = select(compose(mirrored(2, "ring")).distribute)

    def alone():
        with tf.device("GPU:0"):
            return tf.raw_ops.CollectiveReduceV2(
                input=tf.ones(2),
                group_size=2,
                group_key=77,
                instance_key=77,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
            )

    with (
        pytest.raises(trainer.TrainerError, match="GPU:0, GPU:1 did not finish in 1 s"),
        watchdog.watching(devices, 0.2, print),
    ):
        devices.watched(alone)
