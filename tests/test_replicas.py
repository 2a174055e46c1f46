"""Any number of replicas and micro-batches gives the answer of one device with the whole batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from keras import layers
from support import *

CLIPPING = [{}, {"clipnorm": 0.05}, {"global_clipnorm": 0.05}, {"clipvalue": 0.01}]
REDUCTIONS = ["sum_over_batch_size", "sum", "mean_with_sample_weight", None]


def tagger(clipping, scaled, reduction, masked):
    regulariser = keras.regularizers.L2(0.01) if reduction else None
    model = keras.Sequential(
        [
            keras.Input((5,), dtype="int32"),
            layers.Embedding(7, 4, mask_zero=masked),
            layers.Dense(3, kernel_regularizer=regulariser, kernel_constraint=keras.constraints.MaxNorm(1.0)),
        ]
    )
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    optimizer = keras.optimizers.SGD(schedule, 0.9, weight_decay=0.01, use_ema=True, ema_momentum=0.5, **clipping)
    optimizer = keras.optimizers.LossScaleOptimizer(optimizer, dynamic_growth_steps=2) if scaled else optimizer
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction)
    model.compile(optimizer, loss, metrics=["accuracy"], weighted_metrics=["sparse_categorical_accuracy"])
    return model


@settings(max_examples=16)
@given(
    count=st.integers(1, 4),
    mode=st.sampled_from([GRAPH, XLA, reach("update"), EAGER]),
    accumulation=st.integers(1, 3),
    clipping=st.sampled_from(CLIPPING),
    scaled=st.booleans(),
    reduction=st.sampled_from(REDUCTIONS),
    masked=st.booleans(),
    remainder=st.integers(0, 5),
    streamed=st.booleans(),
)
@example(4, XLA, 2, CLIPPING[2], True, REDUCTIONS[0], True, 1, False)
@example(3, GRAPH, 1, CLIPPING[1], False, REDUCTIONS[2], True, 2, True)
@example(2, XLA, 3, CLIPPING[3], False, REDUCTIONS[1], True, 1, True)
@example(2, GRAPH, 2, CLIPPING[0], False, REDUCTIONS[3], False, 3, False)
def test_parts_add_up_to_the_whole(count, mode, accumulation, clipping, scaled, reduction, masked, remainder, streamed):
    random, rows = np.random.default_rng(0), 24 + remainder
    x = random.integers(1, 7, (rows, 5)) * (np.arange(5) < random.integers(1, 6, (rows, 1)))
    data = (x, random.integers(3, size=(rows, 5)), random.random((rows, 5)).astype("float32"))
    ours, theirs = (seeded(lambda: tagger(clipping, scaled, reduction, masked)) for _ in range(2))
    whole = {"batch_size": 6 * accumulation, "validation_batch_size": 6, "validation_data": data, "epochs": 2}
    expected = (
        with_dense_gradients(theirs).fit(*data[:2], sample_weight=data[2], **whole, shuffle=False, verbose=0).history
    )

    batches = tf.data.Dataset.from_tensor_slices(data).batch(6)
    arrays = {"x": data[0], "y": data[1], "sample_weight": data[2], "batch_size": 6}
    overrides = [*mode, *replicas(count), f"train.accumulation_steps={accumulation}"]
    history = fit(
        ours,
        **({"x": batches} if streamed else arrays),
        validation_data=data,
        validation_batch_size=6,
        epochs=2,
        overrides=overrides,
    )
    assert_same_weights(ours, theirs)
    assert_same_history(history, expected)


@both_modes
def test_outputs_with_their_own_masks_and_an_activity_loss(mode):
    def make():
        inputs = [keras.Input((4,), dtype="int32") for _ in range(2)]
        table = layers.Embedding(5, 3, mask_zero=True)
        dense = [layers.Dense(1, name=name, activity_regularizer="l2") for name in "ab"]
        model = keras.Model(inputs, [layer(table(one)) for layer, one in zip(dense, inputs, strict=True)])
        model.compile("adam", ["mse", keras.losses.MeanAbsoluteError(reduction="sum")], loss_weights=[2.0, 0.5])
        return model

    random = np.random.default_rng(0)
    data = {
        "x": list(random.integers(5, size=(2, 14, 4))),
        "y": list(random.normal(size=(2, 14, 4, 1))),
        "batch_size": 7,
    }
    assert_like_keras(make, lambda: data, [*mode, *replicas(3)])


def test_a_loss_of_the_users_own_is_not_multiplied_by_the_replicas():
    class Own(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return tf.reduce_mean(tf.square(y - y_pred))

    def make():
        model = Own([keras.Input((6,)), layers.Dense(6)])
        model.compile("sgd")
        return model

    x, _ = classes(11)
    assert_like_keras(make, lambda: {"x": x, "y": -x, "batch_size": 5}, [*GRAPH, *replicas(2)])


@both_modes
def test_clipping_comes_after_the_all_reduce(mode):
    model = line(keras.optimizers.SGD(1.0, global_clipnorm=1.0))
    fit(model, column(1, 1), column(100, 100), overrides=[*mode, *replicas(2)])
    assert slope(model) == pytest.approx(1.0)


@both_modes
def test_overflow_on_one_replica_skips_the_step_on_all(mode):
    model = line(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.25), initial_scale=2.0**15))
    fit(model, column(1, 1e20, 1, 1), column(1, 1e18, 2, 2), batch_size=2, overrides=[*mode, *replicas(2), "run_dir=r"])
    assert slope(model) == pytest.approx(1.0)  # the second batch alone: 0.25 * 2 * 2
    assert float(model.optimizer.dynamic_scale) == 2.0**14
    assert summary("r")["skipped_updates"] == 1


@both_modes
def test_keras_accumulation_on_two_replicas_is_the_doubled_batch(mode):
    model = line(keras.optimizers.SGD(0.5, gradient_accumulation_steps=2))
    fit(model, column(1, 1, 1, 1), column(1, 2, 3, 6), batch_size=2, overrides=[*mode, *replicas(2)])
    assert (slope(model), int(model.optimizer.iterations)) == (pytest.approx(3.0), 1)


def test_a_schedule_advances_per_update():
    halving = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    model = line(keras.optimizers.SGD(halving, gradient_accumulation_steps=2))
    model.compile(model.optimizer, lambda _, y: -y)
    fit(model, column(*[1] * 6), column(*[0] * 6), batch_size=1, overrides=[*GRAPH, "run_dir=run"])
    assert slope(model) == pytest.approx(1 + 0.5 + 0.25)
    assert scalars("run")["train/learning_rate"][-1] == (6, 0.25)


@both_modes
def test_a_batch_of_three_on_two_replicas_is_the_mean_over_three(mode):
    model = line(keras.optimizers.SGD(0.5))
    history = fit(model, column(1, 1, 1), column(0, 0, 9), overrides=[*mode, *replicas(2)])
    assert (slope(model), history["loss"]) == (pytest.approx(3.0), [pytest.approx(27.0)])


def test_many_steps_per_execution_on_two_replicas():
    model = classifier(steps_per_execution=32)
    fit(model, tf.data.Dataset.from_tensor_slices(classes(80)).batch(2), overrides=[*GRAPH, *replicas(2)])
    assert int(model.optimizer.iterations) == 40


@both_modes
def test_replicas_draw_different_dropout_masks(mode):
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((400,)), layers.Dropout(0.5, seed=1), dense])
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: -y)
    fit(model, np.ones((2, 400)), np.ones(2), overrides=[*mode, *replicas(2)])
    # A weight is 1 where exactly one replica kept its input.
    assert np.mean(model.get_weights()[0] == 1) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("mode", [GRAPH, reach("update")], ids=["graph", "update"])
def test_synchronized_batch_norm_sees_the_whole_batch(mode):
    x, y = classes(23)
    arguments = {"x": x, "y": y, "batch_size": 10}

    def make():
        return classifier(layers.BatchNormalization(synchronized=True), optimizer="sgd")

    assert_like_keras(make, lambda: arguments, [*mode, *replicas(4)])
    with pytest.raises(trainer.BadInput, match="synchronized BatchNormalization"):
        fit(make(), **arguments, overrides=[*XLA, *replicas(2)])


def test_unsynchronized_moving_statistics_are_the_replicas_mean():
    norm = layers.BatchNormalization(momentum=0.5)
    model = keras.Sequential([keras.Input((1,)), norm])
    model.compile("sgd", "mse")
    fit(model, column(0, 2, 10, 14), column(0, 0, 0, 0), overrides=[*XLA, *replicas(2)])
    assert (float(norm.moving_mean[0]), float(norm.moving_variance[0])) == pytest.approx((3.25, 0.5 + 0.5 * 2.5))


def test_callbacks_see_and_change_the_users_own_model():
    x, y = classes()
    seen = []

    class Meddling(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            seen.append(self.model.get_weights()[0].sum() + float(self.model.optimizer.iterations))
            self.model.optimizer.learning_rate = 0.01 * (batch + 1)

        def on_epoch_end(self, epoch, logs):
            self.model.set_weights([weight * 0.9 for weight in self.model.get_weights()])

    def arguments():
        return {"x": x, "y": y, "batch_size": 10, "epochs": 2, "callbacks": [Meddling()]}

    ours, theirs = assert_like_keras(classifier, arguments, [*XLA, *replicas(2)])
    np.testing.assert_allclose(seen[:8], seen[8:], rtol=1e-4)
    for own, expected in zip(ours.optimizer.variables, theirs.optimizer.variables, strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-5)
    assert not isinstance(ours.weights[0].value, tf.distribute.DistributedValues)


@pytest.mark.parametrize("inside_scope", [False, True])
@both_modes
def test_a_model_built_under_the_users_strategy(mode, inside_scope):
    x, y = classes(23)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        ours = seeded(lambda: classifier(optimizer=keras.optimizers.AdamW(0.01, global_clipnorm=0.1)))
    theirs = seeded(lambda: classifier(optimizer=keras.optimizers.AdamW(0.01, global_clipnorm=0.1)))
    arguments = {"batch_size": 10, "epochs": 2, "validation_data": (x, y)}
    with strategy.scope() if inside_scope else tf.name_scope(""):
        history = fit(ours, x, y, **arguments, overrides=[*mode, "run_dir=run"])
    assert "AdamW, learning rate 0.01" in Path("run/train.log").read_text()
    assert_same_history(history, theirs.fit(x, y, **arguments, shuffle=False, verbose=0).history)
    assert_same_weights(ours, theirs)
    np.testing.assert_array_equal(*strategy.experimental_local_results(ours.weights[0].value))


@pytest.mark.parametrize("way", ["ring", "one_device"])
def test_all_reduce_methods(way):
    x, y = classes()
    overrides = [*XLA, "distribute=mirrored", "distribute.devices=[CPU:1,CPU:3]", f"distribute.all_reduce={way}"]
    assert_like_keras(classifier, lambda: {"x": x, "y": y}, [*overrides, "train.accumulation_steps=1", "run_dir=run"])
    assert summary("run")["devices"] == ["CPU:1", "CPU:3"]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_ring_sums_an_embedding_s_slices_of_any_length(accumulation):
    def make():
        stack = [layers.Embedding(7, 3), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
        model.compile("adam", "mse")
        return model

    data = tf.data.Dataset.range(2, 14).map(lambda n: (tf.reshape(tf.range(3 * n) % 7, [3, n]), tf.ones([3])))
    ours, alone, more = seeded(make), seeded(make), [*GRAPH, f"train.accumulation_steps={accumulation}"]
    fit(ours, data, overrides=[*more, *replicas(2), "distribute.all_reduce=ring"])
    fit(alone, data, overrides=more)
    assert_same_weights(ours, alone)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (replicas(8), "trainer.start"),
        ([*replicas(2), "distribute.all_reduce=nccl"], "real GPU"),
        (["distribute=mirrored", "distribute.devices=[CPU:9]"], "no CPU:9"),
        (["distribute=tpu"], "no TPU.*tensorflow-tpu"),
        (["distribute=tpu", "distribute.tpu=my-node"], "grpc://"),
        (["distribute=multi_worker"], "TF_CONFIG"),
        ([*reach("block"), *replicas(2)], "xla_reach=step"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(overrides, message):
    with pytest.raises(trainer.BadInput, match=message):
        fit(classifier(), *classes(), overrides=overrides)
