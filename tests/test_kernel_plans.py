"""`compile.kernels` in whole runs."""

import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import *

import trainer
from trainer.compilation.plan import Plan
from trainer.devices import hardware
from trainer.errors import BadInput
from trainer.internals import tf_private
from trainer.kernels import bridge
from trainer.kernels.library import BuildFailed, Library
from trainer.tuning import standings, survey
from trainer.tuning.kernel_pacing import KernelPacing
from trainer.tuning.race import Race
from trainer.tuning.trials import Trial
from trainer.tuning.tuner import Tuner

KERNELS = [*GRAPH, "compile.kernels=true"]


def convnet(side=8):
    x = keras.Input((side, side, 3))
    stem = layers.Conv2D(5, 3, padding="same", activation="relu")(x)
    branch = layers.BatchNormalization()(layers.Conv2D(5, 3, padding="same", use_bias=False)(stem))
    pooled = layers.GlobalAveragePooling2D()(layers.MaxPool2D()(layers.ReLU()(stem + branch)))
    model = keras.Model(x, layers.Dense(3)(pooled))
    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    return model


def images(rows=20, side=8):
    return np.random.default_rng(0).normal(size=(rows, side, side, 3)).astype("float32"), np.arange(rows) % 3


@pytest.mark.parametrize("mode", [GRAPH, XLA, EAGER], ids=["graph", "xla", "eager"])
def test_a_run_on_kernels_is_keras_s_and_says_which_ran(mode):
    arguments = dict(zip("xy", images(), strict=True), batch_size=8, epochs=2, validation_data=images(11))
    assert_like_keras(convnet, lambda: arguments, [*mode, "compile.kernels=true", "run_dir=run"])
    ran = summary("run")["effective"]
    assert ran["kernels"] == [
        "activation",
        "batch_norm",
        "convolution",
        "pooling",
        "resampling",
        *["update"] * (mode == GRAPH),
    ]
    assert ran["xla_reach"] == ("update" if mode == XLA else None)


class Doubled(layers.Layer):
    call = tf.function(lambda self, x: 2 * x)


@pytest.mark.parametrize(
    ("layer", "cores", "expected"),
    [
        (layers.BatchNormalization, 2, True),
        (layers.BatchNormalization, 1, False),
        (layers.BatchNormalization, 5, False),
        (lambda: layers.Lambda(lambda x: x @ tf.eye(x.shape[-1])), 2, False),
        (Doubled, 2, False),
        (lambda: layers.Lambda(lambda x: tf.cond(x[0, 0] > 0, lambda: x, lambda: -x), lambda shape: shape), 2, False),
    ],
    ids=["kernels alone", "one core", "many cores", "a stock product", "a call", "a branch"],
)
def test_on_few_cores_one_thread_starts_the_ops_of_a_step_on_kernels(monkeypatch, layer, cores, expected):
    bridge.op("update", "sum_all")(tf.ones(1))  # starts the workers for the real cores
    used, executor = [], tf_private.single_threaded_executor
    monkeypatch.setattr(hardware, "cores", lambda: cores)
    monkeypatch.setattr(tf_private, "single_threaded_executor", lambda: used.append(True) or executor())
    arguments = dict(zip("xy", classes(37), strict=True), batch_size=8, epochs=2, validation_data=classes(11))
    assert_like_keras(lambda: classifier(layer()), lambda: arguments, KERNELS)
    assert bool(used) == expected


def test_accumulation_on_kernels_with_its_branch_inside_a_branch():
    def make():
        model = classifier()
        model.compile(keras.optimizers.SGD(0.1, gradient_accumulation_steps=2), model.loss)
        return model

    assert_like_keras(make, lambda: dict(zip("xy", classes(32), strict=True), batch_size=8), KERNELS)


def test_a_step_on_one_thread_that_is_not_finite_changes_no_weight():
    (x, y), model = classes(8), classifier(layers.BatchNormalization())
    x[0, 0], before = np.nan, model.get_weights()
    with pytest.raises(trainer.Diverged):
        fit(model, x, y, batch_size=8, overrides=KERNELS)
    for weight, old in zip(model.get_weights(), before, strict=True):
        np.testing.assert_array_equal(weight, old)


WITH_NO_THREAD_TO_SPARE = """
import tensorflow as tf
tf.config.threading.set_inter_op_parallelism_threads(1)
tf.config.threading.get_inter_op_parallelism_threads = lambda: 2
from keras import layers
from support import *
from trainer.devices import hardware
from trainer.internals import tf_private

hardware.cores = lambda cores=hardware.cores(): min(cores, 2)
used, executor = [], tf_private.single_threaded_executor
tf_private.single_threaded_executor = lambda: used.append(True) or executor()
model = keras.Sequential([keras.Input((4,)), layers.BatchNormalization(), layers.Dense(900)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True))
fit(model, np.ones((40, 4)), np.arange(40), batch_size=20, overrides=[*GRAPH, "compile.kernels=true"])
print(bool(used) == (hardware.cores() == 2))
"""


def test_a_step_on_one_thread_never_waits_for_a_second(process):
    assert process(program=("-c", WITH_NO_THREAD_TO_SPARE)).out.strip() == "True"


def test_a_profile_shows_kernels_under_their_layer():
    overrides = [*KERNELS, "profile.enabled=true", "run_dir=run"]
    fit(classifier(layers.Dense(4, name="hidden")), *classes(200), batch_size=8, overrides=overrides)
    [device] = json.loads(Path("run/profile.json").read_text())["devices"].values()
    assert "TrainerConvolve" in device["ops"] and "hidden" in device["layers"]


def test_a_residual_net_with_sums_large_enough_for_kernels_is_keras_s():
    arguments = dict(zip("xy", images(12, 41), strict=True), batch_size=8, epochs=2)
    assert_like_keras(lambda: convnet(41), lambda: arguments, KERNELS)


def test_dropout_on_kernels_draws_keras_s_masks():
    arguments = dict(zip("xy", classes(37), strict=True), batch_size=8, epochs=2)
    assert_like_keras(lambda: classifier(layers.Dropout(0.3)), lambda: arguments, [*KERNELS, "run_dir=run"])
    assert "dropout" in summary("run")["effective"]["kernels"]


def test_adamw_on_kernels_decays_the_weights_that_keras_s_does():
    def make():
        model = keras.Sequential([keras.Input((3,)), layers.Embedding(30, 4), layers.Flatten(), layers.Dense(3)])
        optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.1, 9), 0.5, epsilon=0.01)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True))
        return model

    # No id comes twice in a batch, where Keras would square its slices apart.
    arguments = {"x": np.arange(30).reshape(10, 3), "y": np.arange(10) % 3, "batch_size": 4, "epochs": 2}
    assert_like_keras(make, lambda: arguments, [*KERNELS, "run_dir=run"])
    assert "update" in summary("run")["effective"]["kernels"]


def language_model():
    model = keras.Sequential([keras.Input((4, 3)), layers.Dense(900)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True, ignore_class=7))
    return model


def test_a_loss_over_many_classes_runs_on_kernels_and_a_wrong_label_gets_tensorflow_s_error():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(20, 4, 3)), random.integers(9, size=(20, 4))
    arguments = {"x": x, "y": y, "sample_weight": random.random((20, 4)), "batch_size": 8, "epochs": 2}
    assert_like_keras(language_model, lambda: arguments, [*KERNELS, "run_dir=run"])
    assert "loss" in summary("run")["effective"]["kernels"]
    y[3, 1] = 900
    with pytest.raises(Exception, match="label value of 900"):
        fit(language_model(), x, y, batch_size=10, overrides=KERNELS)


def test_a_mixed_model_runs_on_kernels_in_a_plan_that_makes_it_float32():
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(3, 8, dtype="mixed_bfloat16"), layers.Flatten()])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True))
    fit(model, *images(), overrides=[*KERNELS, "compile.precision=bfloat16_products", "run_dir=run"])
    assert "convolution" in summary("run")["effective"]["kernels"]


@dataclass
class Scaled:
    factor: float

    def __call__(self, x):
        return self.factor * x


@pytest.mark.parametrize("mode", [KERNELS, []], ids=["kernels", "auto"])
def test_an_activation_that_cannot_be_hashed_runs_as_it_is_written(mode):
    arguments = dict(zip("xy", classes(), strict=True), batch_size=8)
    assert_like_keras(
        lambda: classifier(layers.Dense(4, Scaled(0.5)), layers.Activation(Scaled(2.0))), lambda: arguments, mode
    )


def test_images_of_changing_sizes():
    specs = (tf.TensorSpec([None, None, None, 3]), tf.TensorSpec([None], tf.int64))
    batches = [images(3, 8), images(2, 11), images(4, 5)]
    stream = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs).repeat()
    assert_like_keras(lambda: convnet(None), lambda: {"x": stream, "steps_per_epoch": 3, "epochs": 2}, KERNELS)


def test_two_replicas_give_the_weights_of_one():
    arguments = dict(zip("xy", classes(37), strict=True), batch_size=8, epochs=2)
    overrides = [*KERNELS, *replicas(2), "run_dir=run"]
    assert_like_keras(lambda: classifier(layers.LayerNormalization()), lambda: arguments, overrides)
    assert summary("run")["effective"]["kernels"] == ["convolution", "layer_norm", "update"]


def test_a_resumed_run_ends_with_the_same_bits_and_saves_plain_keras():
    whole, resumed = seeded(convnet), seeded(convnet)
    fit(whole, *images(), batch_size=8, epochs=4, overrides=KERNELS)
    fit(seeded(convnet), *images(), batch_size=8, epochs=2, overrides=[*KERNELS, "run_dir=run"])
    fit(resumed, *images(), batch_size=8, epochs=4, overrides=[*KERNELS, "run_dir=run"])
    assert_same_weights(whole, resumed, 0)
    graph = tf.function(resumed).get_concrete_function(tf.zeros([1, 8, 8, 3])).graph
    assert not [op for op in graph.get_operations() if op.type.startswith(bridge.OP_PREFIX)]


@pytest.fixture
def compiling(clock, monkeypatch):
    """Kernels are the fastest, and are ready once the tuner has asked so many times."""
    clock.by_plan, clock.asks_until_kernels = lambda plan: 0.1 if plan.kernels else 1, 0
    monkeypatch.setattr(Library, "has", lambda *_: clock.asks_until_kernels < 0)
    return clock


def test_auto_trains_on_stock_ops_until_kernels_are_compiled_and_the_next_run_starts_on_them(compiling):
    compiling.asks_until_kernels = 3
    found = tuned(classifier(), ["run_dir=run"], epochs=80)
    first_on_kernels = next(step for step, plan in enumerate(compiling.ran) if plan.kernels)
    assert found.leader.plan.kernels and any(plan.jit_compile for plan in compiling.ran[:first_on_kernels])
    assert summary("run")["effective"]["kernels"] == ["convolution"]
    compiling.ran.clear()
    tuned(classifier(), epochs=1000, callbacks=[keras.callbacks.EarlyStopping("loss", min_delta=9)])
    assert compiling.ran[0].kernels


@pytest.mark.parametrize(
    ("megabytes", "share", "is_tiny", "order"),
    [
        (900, 0.9, False, ["kernels"]),
        (900, 0.5, False, ["kernels", "xla"]),
        (1400, 0.9, False, ["xla", "kernels"]),
        (900, 0.9, True, ["xla", "kernels"]),
    ],
    ids=["needless", "likely to win", "room", "tiny"],
)
def test_without_room_xla_waits_for_kernels_and_is_tried_if_they_leave_it_much(
    compiling, monkeypatch, megabytes, share, is_tiny, order
):
    if not is_tiny:
        monkeypatch.setattr(standings, "TINY_STEP_FLOPS", 0)
    compiling.asks_until_kernels, compiling.kernel_share = 2, share
    compiling.peaks = itertools.repeat(megabytes * 2**20)
    found = tuned(classifier(), epochs=80)
    tried = ["xla" if plan.jit_compile else "kernels" for plan in found.trials if plan.jit_compile or plan.kernels]
    assert list(dict.fromkeys(tried)) == order


@pytest.mark.parametrize(("share", "is_tried"), [(0.7, True), (0.9, False)])
def test_the_next_run_tries_xla_unless_kernels_take_nearly_all_of_a_step(compiling, monkeypatch, share, is_tried):
    monkeypatch.setattr(standings, "TINY_STEP_FLOPS", 0)
    compiling.kernel_share, compiling.peaks = share, itertools.repeat(900 * 2**20)
    assert not any(plan.jit_compile for plan in tuned(classifier(), epochs=80).trials)
    compiling.ran.clear()
    found = tuned(classifier(), epochs=80)
    assert compiling.ran[0].kernels and any(plan.jit_compile for plan in found.trials) == is_tried


@pytest.mark.parametrize(("share", "is_tried"), [(0.7, True), (0.9, False)])
def test_a_long_run_tries_xla_unless_kernels_take_nearly_all_of_a_step(compiling, monkeypatch, share, is_tried):
    monkeypatch.setattr(standings, "TINY_STEP_FLOPS", 0)
    monkeypatch.setattr(standings, "LONG_RUN_SECONDS", 0)
    compiling.kernel_share, compiling.peaks = share, itertools.repeat(900 * 2**20)
    assert any(plan.jit_compile for plan in tuned(classifier(), epochs=80).trials) == is_tried


def test_compiling_is_paused_while_plans_are_timed_against_each_other(clock, monkeypatch):
    paused, trained = [], []
    monkeypatch.setattr(bridge, "pause_compiling", paused.append)
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, logs: trained.append((clock.ran[-1], paused[-1]))
    )
    clock.ms[None] = 20.0
    found = tuned(classifier(), ["compile.rewrites=false"], callbacks=[note])
    assert not found.leader.plan.jit_compile and not paused[-1] and not trained[-1][1]
    assert {is_paused for plan, is_paused in trained if plan.jit_compile} == {True}


def test_compiling_gets_what_challengers_leave_of_a_tenth_of_the_time(monkeypatch):
    paused, used = [], iter([50.0, 58.0, 60.0, 60.0])
    monkeypatch.setattr(bridge, "pause_compiling", paused.append)
    monkeypatch.setattr(bridge, "compiling_seconds", lambda: next(used))
    monkeypatch.setattr(hardware, "cores", lambda: 2)
    pacing = KernelPacing(standings.Standings(Trial(Plan()), Plan(), "guessed", spent=1.0))
    for passed in (51, 59, 61):
        pacing.before_block(passed)
    assert paused == [False, True, False]


def test_a_block_says_how_long_kernels_ran(monkeypatch):
    blocks = []
    monkeypatch.setattr(Tuner, "observe", lambda _, program, block, short: blocks.append((program.plan.kernels, block)))
    for overrides in (KERNELS, GRAPH):
        fit(classifier(), *classes(), epochs=2, overrides=overrides)
    assert {(kernels, 0 < block.kernel_seconds < block.seconds) for kernels, block in blocks} == {
        (True, True),
        (False, False),
    }


def test_tune_leaves_every_kernel_compiled_that_the_next_run_will_look_for(cli, monkeypatch):
    asked, wait_for = set(), Library.wait_for
    monkeypatch.setattr(Library, "wait_for", lambda one, families: asked.update(families) or wait_for(one, families))
    monkeypatch.setattr(Library, "has", lambda _, families: asked.issuperset(families))
    monkeypatch.setattr(survey, "process_settings_to_try", lambda *_: [])
    monkeypatch.setattr(Race, "winner_among", lambda _, among: max(among, key=lambda trial: trial.plan.kernels))
    cli("tune", "model.widths=[8]", "compile.jit_compile=false")
    assert "kernels (remembered)" in cli("model.widths=[8]", "compile.jit_compile=false").out


def test_a_run_does_not_wait_for_the_kernels_of_a_remembered_plan(compiling, monkeypatch):
    tuned(classifier(), epochs=80)
    compiling.ran.clear()
    compiling.asks_until_kernels = np.inf
    tuned(classifier(), epochs=80)
    assert not any(plan.kernels for plan in compiling.ran)


@pytest.mark.parametrize("override", ["compile.kernels=false", "compile.rewrites=false", "deterministic=true"])
def test_auto_leaves_kernels_out(compiling, override):
    tuned(classifier(), [override, "run_dir=run"])
    assert not any(plan.kernels for plan in compiling.ran) and summary("run")["effective"]["kernels"] == []


def test_without_numba_auto_says_so_and_a_pinned_run_is_refused(compiling, monkeypatch):
    monkeypatch.setattr(bridge, "obstacle", lambda: "Numba is not installed")
    found = tuned(classifier())
    assert "Our CPU kernels are not used, since Numba is not installed." in found.notes
    assert not any(plan.kernels for plan in found.trials)
    with pytest.raises(BadInput, match="since Numba is not installed"):
        fit(classifier(), *classes(), overrides=KERNELS)


def test_auto_goes_on_when_kernels_do_not_compile(clock, monkeypatch):
    def fail(*_):
        raise BuildFailed("Traceback\nMemoryError")

    monkeypatch.setattr(Library, "is_ready", fail)
    found = tuned(classifier())
    assert found.leader.plan.jit_compile and any("did not compile: MemoryError" in note for note in found.notes)


@pytest.mark.parametrize("other", ["compile.rewrites=false", "compile.xla_reach=block"])
def test_choices_that_leave_kernels_nothing_are_refused(other):
    with pytest.raises(BadInput, match=other.split("=")[0]):
        fit(classifier(), *classes(), overrides=["compile.kernels=true", other])


LOADED = """
import sys
from support import *

for overrides in (["compile.kernels=false"], [], ["compile.kernels=true"]):
    fit(classifier(), *classes(), overrides=overrides)
    print([name for name in ("llvmlite", "numba") if name in sys.modules])
"""


def test_training_never_loads_numba_and_a_short_run_not_even_llvm(process):
    assert process(program=("-c", LOADED)).out.split("\n")[:3] == ["[]", "[]", "['llvmlite']"]


def test_evaluate_and_predict_use_kernels_that_are_compiled_and_wait_for_none(cli, monkeypatch):
    cli("model=mlp", "data=digits", "train.epochs=1", "run_dir=run")
    np.savez("rows.npz", x=np.random.default_rng(0).integers(16, size=(9, 8, 8)))
    results = []
    for is_compiled in (False, True):
        monkeypatch.setattr(Library, "has", lambda *_, answer=is_compiled: answer)
        for command in (["evaluate", "run"], ["predict", "run", "rows.npz"]):
            before = bridge.busy_seconds()
            results.append([float(number) for number in re.findall(r"\d+\.?\d*", cli(*command).out)])
            assert (bridge.busy_seconds() > before) == is_compiled
    for plain, on_kernels in zip(results[:2], results[2:], strict=True):
        assert plain and on_kernels == pytest.approx(plain, abs=1e-4)


def test_bfloat16_products_on_kernels_stay_near_float32():
    def wide():
        return classifier(layers.Dense(32, "tanh"), layers.Dense(17, "tanh"))

    exact, rounded = seeded(wide), seeded(wide)
    fit(exact, *classes(37), batch_size=8, shuffle=False, overrides=KERNELS)
    overrides = [*KERNELS, "compile.precision=bfloat16_products", "run_dir=run"]
    fit(rounded, *classes(37), batch_size=8, shuffle=False, overrides=overrides)
    assert summary("run")["effective"]["precision"] == "bfloat16_products"
    assert (
        1e-6 < max(np.abs(a - b).max() for a, b in zip(exact.get_weights(), rounded.get_weights(), strict=True)) < 0.01
    )


FAULTS = """
import json, psutil, resource
from keras import layers
from support import *

faults = []
note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: faults.append(resource.getrusage(0).ru_minflt))
model = classifier(layers.Dense(2**14, "gelu"), layers.Dense(4))
fit(model, *classes(1200), batch_size=600, epochs=16, callbacks=[note], overrides=[*GRAPH, "compile.kernels=true"])
held = psutil.Process().memory_info().rss
np.ones(2**25)
print(json.dumps([np.median(np.diff(faults)), psutil.Process().memory_info().rss - held]))
"""


def test_steps_on_kernels_reuse_their_memory_and_the_process_frees_as_usual_afterwards(process):
    faults, kept = json.loads(process(program=("-c", FAULTS)).out)
    assert faults < 600 * 2**14 * 4 / 4096 / 4  # a quarter of one activation's pages
    assert kept < 2**25


def test_explain_lists_the_kernels(cli):
    chosen = ["model=mlp", "data=digits", *KERNELS]
    assert "our CPU kernels for activation, convolution" in cli("explain", *chosen).out
