"""`trainer.fit` takes what `Model.fit` takes, and gives its answer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import *

X, Y = classes(44)


def batches():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)


def generator(passes=1):
    for _ in range(passes):
        yield from batches().as_numpy_iterator()


class Rows(keras.utils.PyDataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.asked = []

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.asked.append(index)
        return X[index * 8 : index * 8 + 8], Y[index * 8 : index * 8 + 8]


ARGUMENTS = {
    "validation_split": lambda: {"x": X, "y": Y, "validation_split": 0.25, "validation_batch_size": 3},
    "validation_freq": lambda: {
        "x": X,
        "y": Y,
        "validation_data": (X, Y, Y * 1.0),
        "validation_freq": [2],
        "epochs": 3,
    },
    "class_weight": lambda: {"x": X, "y": Y, "class_weight": {0: 3.0, 2: 0.5}},
    "sample_weight": lambda: {"x": X.astype("float64"), "y": Y, "sample_weight": np.abs(X[:, 0])},
    "initial_epoch": lambda: {"x": tf.constant(X), "y": Y, "initial_epoch": 2, "epochs": 4},
    "steps_per_epoch": lambda: {"x": X, "y": Y, "batch_size": 4, "steps_per_epoch": 4, "epochs": 4},
    "dataset": lambda: {"x": batches(), "validation_data": batches(), "class_weight": {1: 2.0}},
    "unknown_length": lambda: {
        "x": batches().filter(lambda *_: True),
        "validation_data": batches().filter(lambda *_: True),
    },
    "endless": lambda: {
        "x": batches().repeat(),
        "steps_per_epoch": 4,
        "validation_data": batches().repeat(),
        "validation_steps": 6,
    },
    "generator": lambda: {"x": generator(3), "steps_per_epoch": 7},
    "py_dataset": lambda: {"x": Rows(), "validation_data": Rows()},
    "py_dataset_workers": lambda: {"x": Rows(workers=2)},
}


@both_modes
@pytest.mark.parametrize("arguments", ARGUMENTS.values(), ids=ARGUMENTS)
def test_arguments(arguments, mode):
    assert_like_keras(
        lambda: classifier(weighted_metrics=["sparse_categorical_crossentropy"]),
        lambda: {"epochs": 2} | arguments(),
        mode,
    )


def test_tuning_takes_no_batch_from_a_generator():
    assert_like_keras(classifier, lambda: {"x": generator()}, ["compile.jit_compile=true"])


def test_a_shuffled_dataset_has_the_orders_that_iterating_it_gives():
    def shuffled():
        return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(44, seed=1).batch(8)

    ours, theirs, dataset = seeded(classifier), seeded(classifier), shuffled()
    for batch in (batch for _ in range(3) for batch in dataset):
        theirs.train_on_batch(*batch)
    fit(ours, seeded(shuffled), epochs=3, overrides=[])
    assert_same_weights(ours, theirs)


def test_a_py_dataset_is_reshuffled_and_told_of_each_epoch():
    class Told(Rows):
        def on_epoch_end(self):
            epochs.append(self.asked[-6:])

    epochs = []
    fit(classifier(), Told(), epochs=3, shuffle=True)
    # As under Keras, it is also told once before training.
    assert [sorted(epoch) for epoch in epochs[1:]] == [list(range(6))] * 3
    assert epochs[1] != epochs[2]


def test_a_generator_that_runs_out_stops_training_with_a_warning():
    with pytest.warns(UserWarning, match="ran out in epoch 2"):
        assert len(fit(classifier(), generator(), epochs=3)["loss"]) == 1


def test_a_cached_dataset_is_read_once():
    reads = []
    counted = batches().map(
        lambda x, y: (x + 0 * tf.numpy_function(lambda: reads.append(1) or np.float32(0), [], "float32"), y)
    )
    counted = counted.map(lambda x, y: (tf.ensure_shape(x, [None, 6]), y))
    fit(classifier(), counted.cache(), epochs=3)
    assert len(reads) == 6


def test_autotuning_is_off_so_that_dropping_an_iterator_cannot_stall(monkeypatch):
    seen, iterate = [], type(batches()).__iter__
    monkeypatch.setattr(
        tf.data.Dataset, "__iter__", lambda self: seen.append(self.options().autotune.enabled) or iterate(self)
    )
    fit(classifier(), batches().prefetch(tf.data.AUTOTUNE), validation_data=batches(), epochs=2)
    assert set(seen) == {False}


def several_inputs_and_outputs():
    a, b = keras.Input((6,), name="a"), keras.Input((6,), name="b")
    shared, frozen = layers.Dense(4, activation="tanh"), layers.Dense(4, trainable=False)
    joined = frozen(layers.Add()([shared(a), shared(b)]))
    outputs = {
        "kind": layers.Dense(3, activation="softmax", name="kind")(joined),
        "size": layers.Dense(1, name="size")(joined),
    }
    model = keras.Model({"a": a, "b": b}, outputs)
    losses = {"kind": "sparse_categorical_crossentropy", "size": "mse"}
    model.compile(
        "adam", losses, loss_weights={"kind": 1.0, "size": 0.3}, metrics={"kind": ["accuracy"], "size": ["mae"]}
    )
    return model, {"x": {"a": X, "b": -X}, "y": {"kind": Y, "size": X[:, :1]}, "batch_size": 11}


def masked_sequences():
    model = keras.Sequential(
        [keras.Input((6,), dtype="int32"), layers.Embedding(4, 3, mask_zero=True), layers.GRU(4), layers.Dense(1)]
    )
    model.compile("adam", "mse")
    return model, {"x": (np.abs(X) * 2).astype(int) % 4, "y": Y, "batch_size": 11}


def stateful():
    model = keras.Sequential([keras.Input(batch_shape=(11, 6, 1)), layers.LSTM(3, stateful=True), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, {"x": X[..., None], "y": Y, "batch_size": 11}


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = layers.Dense(4), layers.Dense(1)
        self.size = keras.metrics.Mean(name="size")

    def call(self, x):
        hidden = self.hidden(x)
        self.add_loss(0.1 * tf.reduce_mean(tf.square(hidden)))
        return self.out(hidden)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return 2 * super().compute_loss(x, y, y_pred, sample_weight, training)

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        self.size.update_state(tf.abs(y_pred))
        return super().compute_metrics(x, y, y_pred, sample_weight) | {"twice": 2 * self.size.result()}


def subclassed():
    model = Subclassed()
    model.compile("adam", "mse")
    return model, {"x": X, "y": Y, "batch_size": 16, "validation_data": (X, Y)}


def optional_input():
    class Maybe(layers.Layer):
        def call(self, x, extra=None):
            return x if extra is None else x + extra

    a, b = keras.Input((6,)), keras.Input((6,), optional=True)
    model = keras.Model([a, b], layers.Dense(1)(Maybe()(a, b)))
    model.compile("sgd", "mse")
    return model, {"x": [X, None], "y": Y}


@both_modes
@pytest.mark.parametrize("case", [several_inputs_and_outputs, masked_sequences, stateful, subclassed, optional_input])
def test_models(case, mode):
    assert_like_keras(lambda: case()[0], lambda: case()[1] | {"epochs": 2}, mode)


def strings():
    lookup = layers.StringLookup(vocabulary=["a", "b", "c"], output_mode="one_hot")
    model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, {"x": tf.constant(np.array(list("abc"))[Y][:, None]), "y": Y}


def ragged():
    class Mean(layers.Layer):
        def call(self, x):
            return tf.reduce_mean(x, 1, keepdims=True)

        def compute_output_spec(self, x):
            return keras.KerasTensor((None, 1))

    inputs = keras.Input((None,), ragged=True)
    model = keras.Model(inputs, layers.Dense(1)(Mean()(inputs)))
    model.compile("sgd", "mse")
    return model, {"x": tf.RaggedTensor.from_tensor(X, Y + 1), "y": Y}


def sparse():
    model = keras.Sequential([keras.Input((6,), sparse=True), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, {"x": tf.sparse.from_dense(X * (X > 0)), "y": Y}


@pytest.mark.parametrize("case", [strings, ragged, sparse])
def test_inputs_that_xla_cannot_take(case):
    for mode in (GRAPH, reach("update"), []):
        assert_like_keras(lambda: case()[0], lambda: case()[1], mode)
    model, arguments = case()
    with pytest.raises(trainer.BadInput, match="string, ragged or sparse"):
        fit(model, **arguments, overrides=XLA)


@pytest.mark.parametrize("name", ["adamw", "rmsprop", "adagrad", "nadam", "lamb", "lion"])
def test_optimizers_on_sparse_gradients(name):
    def make():
        model = keras.Sequential(
            [keras.Input((6,), dtype="int32"), layers.Embedding(9, 2), layers.Flatten(), layers.Dense(1)]
        )
        model.compile(name, "mse")
        return model

    for mode in (GRAPH, reach("block")):
        assert_like_keras(make, lambda: {"x": (np.abs(X) * 3).astype(int) % 9, "y": Y, "batch_size": 11}, mode)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": batches().take(0)}, "no batches"),
        ({"x": batches().repeat()}, "steps_per_epoch"),
        ({"x": X, "y": Y, "overrides": ["optimizer=sgd"]}, "compiled model"),
        ({"x": X, "y": Y, "overrides": "compile=xla"}, "must be a list"),
        ({"x": X, "y": Y, "overrides": ["compile.keep_float32=[nope]", "compile.precision=float32"]}, "no layer nope"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(trainer.BadInput, match=message):
        fit(classifier(), **arguments)


def test_a_validation_generator_goes_on_from_epoch_to_epoch():
    model = classifier(optimizer=keras.optimizers.SGD(0.0))
    history = fit(model, X, Y, epochs=2, validation_data=generator(), validation_steps=2)
    expected = [model.evaluate(X[start : start + 16], Y[start : start + 16], verbose=0)[0] for start in (0, 16)]
    assert history["val_loss"] == pytest.approx(expected, rel=1e-5)
