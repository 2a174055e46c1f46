"""Which run a `run_dir` holds: another is refused, the same resumes, and a model that goes on training continues."""

import csv
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers
from support import *

from trainer.engine import fingerprint, probe
from trainer.storage import checkpoints

pytestmark = pytest.mark.usefixtures("clock")
X, Y = classes(600)
RUN = [*GRAPH, "run_dir=run"]


def net(l2=0.01, skip=False, power=2, optimizer=None, decayed=True, start=0):
    inputs = keras.Input((6,))
    first, last = (keras.initializers.GlorotUniform(start + n) for n in range(2))
    hidden = layers.Dense(6, kernel_initializer=first, kernel_regularizer=keras.regularizers.L2(l2))(inputs)
    model = keras.Model(inputs, layers.Dense(1, kernel_initializer=last)(hidden + inputs if skip else hidden))
    optimizer = optimizer or keras.optimizers.AdamW()
    if not decayed:
        optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, lambda y, out: keras.ops.abs(y - out[:, 0]) ** power)
    return model


def fold(number, scale=1.0):
    rows = tf.data.Dataset.from_tensor_slices((X, Y.astype("float32"))).skip(100 * number).take(100)
    return rows.shuffle(50).batch(25).map(lambda x, y: (x * scale, y))


class Rows(keras.utils.PyDataset):
    def __init__(self, first):
        super().__init__()
        self.x, self.y, self.order = X[first : first + 50], Y[first : first + 50], np.arange(5)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return self.x[self.order[index] :: 5], self.y[self.order[index] :: 5].astype("float32")

    def on_epoch_end(self):
        self.order = np.roll(self.order, 1)


def endless(x):
    while True:
        yield x, x[:, 0]


def cosine(steps):
    return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, steps))


def scheduler(factor):
    return [callbacks.LearningRateScheduler(lambda _, rate: rate * factor)]


def one_label(changed):
    return np.r_[Y[:301], Y[301] + changed, Y[302:]].astype("float32")


class Crash(callbacks.Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch_end(self, epoch, logs=None):
        if epoch == self.epoch:
            raise RuntimeError("crash")


CHANGES = {
    "fold": (lambda other: {"x": fold(other), "y": None}, "data set"),
    "map": (lambda other: {"x": fold(0, 1.0 + other), "y": None}, "data set"),
    "py_dataset": (lambda other: {"x": Rows(other), "y": None}, "data set"),
    "generator": (lambda other: {"x": endless(X[other:][:8]), "y": None, "steps_per_epoch": 2}, "data set"),
    "label": (lambda other: {"y": one_label(other)}, "data set"),
    "validation": (lambda other: {"validation_data": (X, one_label(other))}, "validation set"),
    "l2": (lambda other: {"model": net(l2=0.01 + other)}, "traced model or loss"),
    "skip": (lambda other: {"model": net(skip=other)}, "traced model or loss"),
    "loss": (lambda other: {"model": net(power=2 + other)}, "traced model or loss"),
    "decay": (lambda other: {"model": net(decayed=not other)}, "optimizer setting"),
    "schedule": (lambda other: {"model": net(optimizer=cosine(100 + other))}, "schedule"),
    "scheduler": (lambda other: {"callbacks": scheduler(0.5 + other)}, "schedule"),
    "seed": (lambda other: keras.utils.set_random_seed(other) or {}, "seed"),
    "shuffle": (lambda other: {"shuffle": bool(other)}, "shuffle"),
}


@pytest.mark.parametrize(("change", "part"), CHANGES.values(), ids=CHANGES)
def test_another_run_is_refused_and_loses_nothing_while_the_same_resumes(change, part):
    def train(other, crash_at=None):
        given = {"model": seeded(net), "x": X, "y": one_label(0), "epochs": 3, "callbacks": []} | change(other)
        given["callbacks"] += [callbacks.CSVLogger("log.csv"), Crash(crash_at)]
        return fit(given.pop("model"), **given, overrides=[*RUN, "checkpoint.every_steps=1"])

    with pytest.raises(RuntimeError, match="crash"):
        train(0, crash_at=1)
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    with pytest.raises(trainer.BadInput, match=f"another {part}"):
        train(1)
    assert before == {path: path.read_bytes() for path in before}
    assert len(train(0)["loss"]) == 3
    assert summary("run")["resumed_from_step"] > 0
    assert [row["epoch"] for row in csv.DictReader(Path("log.csv").read_text().splitlines())] == ["0", "1", "2"]


def test_a_finished_run_is_handed_back_only_from_the_same_weights_and_says_so():
    def train(start, **more):
        model = net(start=start)
        return model, fit(model, X, one_label(0), **{"epochs": 2} | more, overrides=RUN)

    first, history = train(0, callbacks=[callbacks.CSVLogger("log.csv")])
    rows = Path("log.csv").read_text()
    with pytest.raises(trainer.BadInput, match="started from other weights"):
        train(5)
    with pytest.raises(trainer.BadInput, match="more than is asked for"):
        train(0, epochs=1)
    with pytest.warns(UserWarning, match="holds this run finished"):
        again, same = train(0, callbacks=[callbacks.CSVLogger("log.csv")])
    assert (same, Path("log.csv").read_text()) == (history, rows)
    assert_same_weights(again, first, 0)


def test_a_finished_run_on_another_generator_is_not_handed_back():
    def train(first):
        fit(
            net(), ((X[n : n + 4], one_label(0)[n : n + 4]) for n in range(first, 99)), steps_per_epoch=3, overrides=RUN
        )

    train(0)
    with pytest.raises(trainer.BadInput, match="another first batch"):
        train(1)


@graph_and_auto
def test_calls_on_one_model_go_on_from_its_live_weights(mode):
    ours, theirs, data = seeded(classifier), seeded(classifier), {"x": X[:24], "y": Y[:24], "batch_size": 8}
    for call in range(3):
        for model in (ours, theirs) if call == 2 else ():
            model.set_weights([one / 2 for one in model.get_weights()])
        history = fit(ours, **data, overrides=[*mode, "run_dir=run"])
        assert_same_history(history, theirs.fit(**data, shuffle=False, verbose=0).history)
    assert (int(ours.optimizer.iterations), summary("run")["steps"]) == (9, 9)
    assert_same_weights(keras.saving.load_model("run/model.keras"), theirs)
    loaded = keras.saving.load_model("run/model.keras")
    fit(loaded, **data, overrides=[*mode, "run_dir=run"])
    assert (int(loaded.optimizer.iterations), summary("run")["steps"]) == (12, 12)


def fine_tune(run, start=0, crash_at=None):
    """A script of three calls, the last after unfreezing and compiling again. It returns each call's weights."""
    model, ends = net(start=start), []
    for call in range(3):
        if call != 1:
            model.layers[1].trainable = bool(call)
            model.compile(keras.optimizers.Adam(0.01 / (1 + call)), "mse")
        crashing = [Crash(crash_at if call == 2 else None)]
        fit(
            model,
            X[:64],
            Y[:64],
            epochs=3,
            callbacks=crashing,
            overrides=[*GRAPH, f"run_dir={run}", "checkpoint.every_steps=2", "checkpoint.keep=1"],
        )
        ends.append(np.concatenate([one.ravel() for one in model.get_weights()]))
    return ends


def test_a_requeued_script_of_several_calls_resumes_in_the_last_though_it_starts_from_other_weights():
    with pytest.raises(RuntimeError, match="crash"):
        fine_tune("run", crash_at=1)
    np.testing.assert_array_equal(fine_tune("run", start=9), fine_tune("whole"))
    assert (summary("run")["resumed_from_step"], summary("run")["steps"]) == (14, 18)


def test_an_earlier_call_whose_checkpoint_had_to_go_is_trained_again_beside_the_folder(monkeypatch):
    monkeypatch.setattr(checkpoints, "EARLIER_CALLS_BYTES", 0)
    ends = fine_tune("run")
    assert [path.name for path in Path("run/checkpoints").glob("call-*")] == ["call-000001"]
    np.testing.assert_array_equal(fine_tune("run"), ends)
    assert summary("run")["steps"] == 18


def test_a_call_that_is_tried_again_on_the_live_model_resumes_unless_the_model_was_changed():
    def train(model, run, crash_at=None):
        overrides = [*GRAPH, f"run_dir={run}", "checkpoint.every_steps=3"]
        fit(model, X[:64], one_label(0)[:64], epochs=4, callbacks=[Crash(crash_at)], overrides=overrides)

    models = {run: net() for run in ("same", "changed")}
    for run, model in models.items():
        with pytest.raises(RuntimeError, match="crash"):
            train(model, run, crash_at=2)
    models["changed"].optimizer.learning_rate = 0.5
    for run, model in models.items():
        train(model, run)
    assert [int(model.optimizer.iterations) for model in models.values()] == [8, 14]


class Steering(callbacks.Callback):
    """Has state of many kinds, changes the model before it is traced, and acts on the rate at each epoch's start."""

    def __init__(self, factor):
        self.factor, self.begun, self.by_epoch, self.total = factor, [], {}, tf.Variable(0.0)

    def on_epoch_begin(self, epoch, logs=None):
        self.begun.append(epoch)
        self.batches = 0
        self.model.optimizer.learning_rate = self.model.optimizer.learning_rate * self.factor
        if epoch == 0:
            self.model.layers[1].trainable, self.model.optimizer.weight_decay = False, 0.3

    def on_train_batch_end(self, batch, logs=None):
        self.batches += 1
        self.total.assign_add(self.factor)

    def on_epoch_end(self, epoch, logs=None):
        self.by_epoch[epoch] = (self.batches, np.float32(logs["loss"]))


def test_a_model_that_is_refused_keeps_none_of_what_the_other_run_s_hooks_had_set():
    overrides = [*GRAPH, "run_dir=run", "checkpoint.every_steps=5"]
    with pytest.raises(RuntimeError, match="crash"):
        fit(net(), Rows(0), epochs=4, callbacks=[Steering(0.5), Crash(1)], overrides=overrides)
    other = net(skip=True)
    with pytest.raises(trainer.BadInput, match="model"):
        fit(other, Rows(0), epochs=4, callbacks=[Steering(0.5), Crash(None)], overrides=overrides)
    assert (other.trainable_weights, other.optimizer.weight_decay) == (other.weights, 0.004)


@pytest.mark.parametrize("every", [7, 5])
def test_callbacks_and_a_data_set_keep_their_state_wherever_they_stand_and_no_hook_runs_twice(every):
    def train(run, crash_at=None, order=1):
        model, steering = net(), [Steering(0.5), Steering(0.9)]
        stopping = [callbacks.EarlyStopping("loss", patience=9, mode=mode) for mode in ("min", "max")]
        listed = [*steering, *stopping, Crash(crash_at)][::order]
        overrides = [*GRAPH, f"run_dir={run}", f"checkpoint.every_steps={every}"]
        fit(model, Rows(0), epochs=4, callbacks=listed, overrides=overrides)
        return (
            model,
            [(one.begun, one.by_epoch, one.total.numpy()) for one in steering],
            [(one.best, one.wait) for one in stopping],
        )

    with pytest.raises(RuntimeError, match="crash"):
        train("run", crash_at=1)
    (resumed, *state), (whole, *expected) = train("run", order=-1), train("whole")
    assert summary("run")["resumed_from_step"] == every
    assert state == expected
    assert_same_weights(resumed, whole, 1e-7)


def test_a_run_that_a_callback_compiled_anew_resumes_only_with_that_optimizer():
    class Switching(callbacks.Callback):
        def __init__(self, again):
            self.again = again

        def switch(self):
            self.model.compile(keras.optimizers.AdamW(beta_1=0.5), "mse")

        def on_train_begin(self, logs=None):
            if self.again:
                self.switch()

        def on_epoch_end(self, epoch, logs=None):
            if epoch == 0:
                self.switch()

    def train(run, again=False, crash_at=None):
        model, overrides = net(), [*GRAPH, f"run_dir={run}", "checkpoint.every_steps=5"]
        fit(model, Rows(0), epochs=3, callbacks=[Switching(again), Crash(crash_at)], overrides=overrides)
        return model

    with pytest.raises(RuntimeError, match="crash"):
        train("run", crash_at=1)
    with pytest.raises(trainer.BadInput, match="do so again in on_train_begin"):
        train("run")
    assert_same_weights(train("run", again=True), train("whole"), 0)


def test_a_callback_whose_state_cannot_be_stored_begins_its_epoch_again():
    class Opening(callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.things = iter([epoch])

        def on_epoch_end(self, epoch, logs=None):
            ended.append(next(self.things))

    def train(crash_at):
        fit(
            net(),
            Rows(0),
            epochs=2,
            callbacks=[Crash(crash_at), Opening()],
            overrides=[*RUN, "checkpoint.every_steps=7"],
        )

    ended = []
    with pytest.raises(RuntimeError, match="crash"):
        train(1)
    train(None)
    assert ended == [0, 1]


def test_a_digest_changes_only_with_its_revision():
    """Checkpoints hold these. If this fails under the same Keras and TensorFlow, raise `fingerprint.REVISION`."""
    known = {(1, "2.22.1", "3.16.0"): "53b9623016f10730"}
    digests = {probe.trace(net(), (tf.TensorSpec([4, 6]), tf.TensorSpec([4]))).fingerprint for _ in range(2)}
    assert len(digests) == 1
    assert digests == {known.get((fingerprint.REVISION, tf.__version__, keras.__version__), *digests)}


def test_a_script_s_run_from_the_first_release_resumes_with_its_callbacks():
    """tests/format_1_fit holds `first_release_script` as commit 75982ac left it, stopped at step 14."""
    from user_project import first_release_script

    shutil.copytree(REPOSITORY / "tests/format_1_fit", "run")
    resumed, whole = first_release_script("run", order=-1), first_release_script("whole")
    assert summary("run")["resumed_from_step"] == 14
    assert_same_history(resumed.history.history, whole.history.history)
    assert_same_weights(resumed, whole)


def test_a_run_from_another_python_resumes_although_its_schedule_has_other_bytecode():
    """tests/python_3_11_fit holds `scheduled_script` as commit 19500b7 left it on Python 3.11, stopped at step 14."""
    from user_project import scheduled_script

    shutil.copytree(REPOSITORY / "tests/python_3_11_fit", "run")
    with pytest.raises(trainer.BadInput, match="another data set"):
        scheduled_script("run", scale=3.0)
    resumed, whole = scheduled_script("run"), scheduled_script("whole")
    assert summary("run")["resumed_from_step"] == 14
    assert_same_weights(resumed, whole)


def test_a_scheduler_s_annotations_may_name_what_only_a_type_checker_imports():
    class Halving(callbacks.LearningRateScheduler):
        def __init__(self, first: Unimported):
            super().__init__(lambda epoch: first / 2**epoch)

    history = trainer.fit(net(), X, Y, epochs=2, verbose=0, callbacks=[Halving(0.5)], overrides=RUN)
    assert history.history["learning_rate"] == [0.5, 0.25]
