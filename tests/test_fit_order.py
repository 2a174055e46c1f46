"""Hooks, reads and traces come in Keras's order, so that what a callback changes takes effect as it does there."""

import itertools
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers
from support import *

pytestmark = pytest.mark.usefixtures("clock")
X, Y = classes()
DATA = {"x": X, "y": Y, "batch_size": 8, "epochs": 4}


class Told(keras.utils.PyDataset):
    def __init__(self, name, events, batches=3):
        super().__init__()
        self.name, self.events, self.batches = name, events, batches

    def __len__(self):
        return self.batches

    def __getitem__(self, index):
        self.events.append(f"{self.name} read")
        return X[8 * index : 8 * index + 8], Y[8 * index : 8 * index + 8]

    def on_epoch_begin(self):
        self.events.append(f"{self.name} begins")

    def on_epoch_end(self):
        self.events.append(f"{self.name} ends")


def events_of(train, stop_at):
    events = []

    class Traced(layers.Layer):
        def call(self, x, training=False):
            events.append(f"trace {training}")
            return x

    class Hooks(callbacks.Callback):
        def __init__(self):
            for hook in (
                name for name in dir(callbacks.Callback) if name.startswith(("on_train", "on_test", "on_epoch"))
            ):
                setattr(self, hook, lambda *given, hook=hook, logs=None: self.note(hook, *given))

        def note(self, hook, *given):
            events.append(" ".join([hook, *(str(one) for one in given if isinstance(one, int))]))
            if events[-1] == stop_at:
                self.model.stop_training = self.model.stop_evaluating = True

    model = classifier(Traced())
    events.clear()
    data = {"x": Told("training", events), "validation_data": Told("validation", events, 2)}
    train(model, **data, epochs=2, callbacks=[Hooks()], verbose=0, shuffle=False)
    return events


def phases(events):
    """How often a step is traced is not Keras's, and batches are read ahead by a thread. So of each kind, only the
    first after each hook of a data set counts."""
    kept, seen = [], set()
    for event in events:
        seen = {one for one in seen if "read" not in one} if event.endswith("begins") else seen
        if event not in seen:
            kept.append(event)
        seen |= {event} if "read" in event or "trace" in event else set()
    return kept


@graph_and_auto
@pytest.mark.parametrize("stop_at", [None, "on_train_begin", "on_train_batch_end 1", "on_test_begin"])
def test_every_hook_read_and_trace_comes_where_it_does_under_keras(mode, stop_at):
    ours = events_of(lambda model, **arguments: trainer.fit(model, **arguments, overrides=mode), stop_at)
    assert phases(ours) == phases(events_of(keras.Model.fit, stop_at))


def freeze(model):
    model.layers[0].trainable = False


def decay(model):
    model.optimizer.weight_decay = 0.5


def compile_anew(model):
    freeze(model)
    model.compile(keras.optimizers.SGD(0.3), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.make_train_function()


def trace_anew(model):
    decay(model)
    model.make_train_function(force=True)


def at(hook, number, change):
    class At(callbacks.Callback):
        pass

    calls = itertools.count()
    setattr(At, hook, lambda self, *_, **__: change(self.model) if next(calls) == number else None)
    return At()


@graph_and_auto
@pytest.mark.parametrize(
    ("hook", "number", "change"),
    [
        ("on_train_begin", 0, freeze),
        ("on_train_begin", 0, decay),
        ("on_train_batch_begin", 0, decay),
        ("on_epoch_begin", 0, compile_anew),
        ("on_epoch_end", 1, compile_anew),
        ("on_train_batch_end", 7, trace_anew),
        ("on_epoch_begin", 1, decay),  # too late for Keras's trace, and so for ours
        ("on_epoch_begin", 1, freeze),
    ],
)
def test_what_a_hook_changes_takes_effect_as_under_keras(mode, hook, number, change):
    more = {"validation_data": (X, Y)}
    assert_like_keras(classifier, lambda: DATA | more | {"callbacks": [at(hook, number, change)]}, mode)


def test_a_hook_compiles_anew_on_several_replicas():
    assert_like_keras(classifier, lambda: DATA | {"callbacks": [at("on_epoch_end", 1, compile_anew)]}, replicas(2))


@graph_and_auto
@pytest.mark.parametrize("change", [compile_anew, trace_anew, decay])
def test_a_change_between_calls(mode, change):
    ours, theirs = assert_like_keras(classifier, lambda: DATA, mode)
    change(ours)
    change(theirs)
    assert_same_history(fit(ours, **DATA, overrides=mode), theirs.fit(**DATA, shuffle=False, verbose=0).history)
    assert_same_weights(ours, theirs)


@graph_and_auto
def test_a_hook_sets_a_data_set_s_targets_before_any_is_read(mode):
    class Targets(keras.utils.PyDataset):
        num_batches, target = 2, 0

        def __getitem__(self, index):
            return column(0), column(self.target)

    data = Targets()
    setting = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: setattr(data, "target", 10 * (epoch + 1)))
    assert fit(line("sgd"), data, epochs=9, callbacks=[setting], overrides=mode)["loss"] == [
        100 * n**2 for n in range(1, 10)
    ]


@pytest.mark.parametrize("offset", range(0, 64, 16))
def test_an_edit_of_an_array_is_seen_as_under_keras_wherever_the_array_lies(offset):
    def lying_at(count):
        room = np.zeros(count + 32, "float32")
        return room[(-room.ctypes.data + offset) % 64 // 4 :][:count]

    y, held_out = lying_at(64), lying_at(64)
    editing = callbacks.LambdaCallback(on_epoch_begin=lambda *_: (y.__iadd__(1), held_out.__iadd__(1)))
    zeros = np.zeros((64, 1), "float32")
    history = fit(line("sgd"), zeros, y, validation_data=(zeros, held_out), epochs=2, callbacks=[editing])
    # Keras copies the training data at the start, and the validation data when it first validates.
    assert history == {"loss": [0, 0], "val_loss": [1, 1]}


class Talking(layers.Layer):
    def call(self, x):
        tf.summary.scalar("inside", tf.reduce_mean(x))
        tf.print("a step", output_stream=f"file://{Path.cwd()}/printed")
        return x


@pytest.mark.parametrize("mode", [GRAPH, [], EAGER, [*GRAPH, "compile.rewrites=true"]], ids=str)
def test_a_layer_s_summaries_and_prints_come_once_a_step(mode):
    model = classifier(Talking(), layers.LayerNormalization())
    for board in ("first", "second"):
        Path("printed").write_text("")
        fit(
            model,
            X[:24],
            Y[:24],
            batch_size=8,
            epochs=2,
            callbacks=[callbacks.TensorBoard(board, update_freq=1)],
            overrides=mode,
        )
        events = [
            one for file in Path(board, "train").iterdir() for one in tf.compat.v1.train.summary_iterator(str(file))
        ]
        assert sum(value.tag.endswith("inside") for event in events for value in event.summary.value) == 6
        assert Path("printed").read_text().count("a step") == 6
