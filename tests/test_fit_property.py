"""Any model, form of data, callbacks, arguments and sequence of calls give `Model.fit`'s answer.

What is not drawn is what docs/fit.md lists as different: shuffling, accumulation, a generator that runs out, and
freezing a layer under an optimizer that already keeps its average.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from keras import callbacks, layers
from support import *
from test_fit_order import at, compile_anew, decay, freeze, trace_anew

ROWS = 26
MIDDLES = {
    "plain": lambda: [layers.Flatten()],
    "statistics": lambda: [layers.BatchNormalization(), layers.MaxPool1D(), layers.Flatten()],
    "random": lambda: [layers.Dropout(0.3), layers.GaussianNoise(0.1), layers.Flatten()],
    "recurrent": lambda: [layers.GRU(3)],
    "regularised": lambda: [layers.LayerNormalization(), layers.Dense(2, activity_regularizer="l2"), layers.Flatten()],
}
OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(0.05, momentum=0.5, global_clipnorm=1.0),
    "adam": lambda: keras.optimizers.Adam(0.01, epsilon=1e-3, use_ema=True, ema_momentum=0.5),
}
CALLBACKS = {
    "stopping": lambda: callbacks.EarlyStopping("loss", min_delta=0.2, patience=1, restore_best_weights=True),
    "scheduler": lambda: callbacks.LearningRateScheduler(lambda _, rate: rate * 0.8),
    "freeze": lambda: at("on_train_begin", 0, lambda model: freeze(model) or model.make_train_function(force=True)),
    "decay": lambda: at("on_epoch_begin", 0, decay),
    "trace": lambda: at("on_epoch_begin", 1, trace_anew),
    "stop": lambda: at("on_train_batch_end", 4, lambda model: setattr(model, "stop_training", True)),
}
BETWEEN_CALLS = {"nothing": lambda model: None, "compile": compile_anew, "trace": trace_anew}


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data) | {"sums": tf.reduce_sum(data[0], 0)}


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def in_form(form, arrays, size):
    batches = [tuple(one[start : start + size] for one in arrays) for start in range(0, ROWS, size)]
    dataset = tf.data.Dataset.from_tensor_slices(arrays).batch(size)
    return {
        "arrays": lambda: dict(zip(("x", "y", "sample_weight"), arrays, strict=False), batch_size=size),
        "dataset": lambda: {"x": dataset},
        "unknown length": lambda: {"x": dataset.filter(lambda *_: True)},
        "py_dataset": lambda: {"x": Batches(batches)},
        "generator": lambda: {"x": (batch for _ in range(99) for batch in batches[:-1]), "steps_per_epoch": 3},
    }[form]()


calls = st.fixed_dictionaries(
    {
        "before": st.sampled_from(list(BETWEEN_CALLS)),
        "form": st.sampled_from(["arrays", "dataset", "unknown length", "py_dataset", "generator"]),
        "size": st.sampled_from([6, 13]),
        "weights": st.sampled_from([None, "samples", "classes"]),
        "callbacks": st.lists(st.sampled_from(list(CALLBACKS)), max_size=2, unique=True),
        "arguments": st.fixed_dictionaries(
            {"epochs": st.integers(2, 5)},
            optional={
                "initial_epoch": st.integers(0, 1),
                "steps_per_epoch": st.integers(1, 3),
                "validation_freq": st.sampled_from([2, [1, 3]]),
                "validation_steps": st.integers(1, 2),
            },
        ),
        "validates": st.booleans(),
    }
)


def arguments_of(call):
    random = np.random.default_rng(0)
    x, y = random.integers(5, size=(ROWS, 4)), random.integers(3, size=ROWS)
    arrays = (x, y, random.random(ROWS, "float32")) if call["weights"] == "samples" else (x, y)
    found = in_form(call["form"], arrays, call["size"]) | call["arguments"]
    if call["weights"] == "classes" and call["form"] != "generator":
        found["class_weight"] = {0: 0.5, 1: 1.0, 2: 2.0}
    if call["validates"]:
        found |= {"validation_data": (x[:10], y[:10]), "validation_batch_size": 5}
    return found | {"callbacks": [CALLBACKS[name]() for name in call["callbacks"]], "shuffle": False, "verbose": 0}


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=30)
@given(
    middle=st.sampled_from(list(MIDDLES)),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    kind=st.sampled_from([keras.Sequential, keras.Sequential, OwnStep]),
    sequence=st.lists(calls, min_size=1, max_size=2),
    mode=st.sampled_from([[], [], GRAPH, XLA]),
    in_a_folder=st.booleans(),
)
def test_trainer_fit_is_model_fit(clock, tmp_path_factory, middle, optimizer, kind, sequence, mode, in_a_folder):
    assume(not (optimizer == "adam" and any("freeze" in call["callbacks"] for call in sequence[1:])))

    def make():
        stack = [layers.Embedding(5, 3, "normal"), *MIDDLES[middle](), layers.Dense(3, activation="softmax")]
        model = kind([keras.Input((4,), dtype="int64"), *stack])
        model.compile(OPTIMIZERS[optimizer](), "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    folder = tmp_path_factory.mktemp("example")
    overrides = [*mode, f"compile.cache_dir={folder}/cache", *[f"run_dir={folder}/run"] * in_a_folder]
    ours, theirs = seeded(make), with_dense_gradients(seeded(make))
    for call in sequence:
        for model in (ours, theirs):
            BETWEEN_CALLS[call["before"]](model)
        history = trainer.fit(ours, **arguments_of(call), overrides=overrides).history
        assert_same_history(history, theirs.fit(**arguments_of(call)).history, 2e-3)
        assert_same_weights(ours, theirs, 3e-4)
        assert int(ours.optimizer.iterations) == int(theirs.optimizer.iterations)


def test_a_layer_frozen_under_a_built_optimizer_keeps_its_weights_and_the_others_get_their_own_average():
    """Keras hands each weight the average of the one before it."""
    model = keras.Sequential([keras.Input((1,)), *(layers.Dense(1, use_bias=False) for _ in range(2))])
    model.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), "mse")
    model.set_weights([column(1), column(2)])
    fit(model, column(1), column(0))
    first, second = (one.item() for one in model.get_weights())
    assert (first, second) == pytest.approx((0.2, 1.6))
    model.layers[0].trainable = False
    model.make_train_function(force=True)
    fit(model, column(1), column(0))
    stepped = second - 0.1 * 2 * first**2 * second
    assert [one.item() for one in model.get_weights()] == pytest.approx([first, (second + stepped) / 2])
