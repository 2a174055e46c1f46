"""The tuner's decisions. Where one depends on time, the times are given, not measured."""

import json
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import keras
import psutil
import pytest
import tensorflow as tf
from keras import layers
from support import *

from trainer.compilation import rewrites
from trainer.compilation.plan import Plan
from trainer.devices import hardware, memory
from trainer.engine.step import Step
from trainer.tuning import race
from trainer.tuning.checking import Checker
from trainer.tuning.choice import choose

LONG = 10**8


def chosen(model, overrides=(), epochs=LONG, data=None):
    return choose(*prepared(model, overrides, data, epochs=epochs))


@pytest.fixture
def times(monkeypatch):
    """Milliseconds a step, by reach or by a test of the plan. The steps still run."""
    given, real = {None: 10.0, "update": 8.0, "step": 6.0, "block": 5.0}, race.Race._step_ms

    def step_ms(self, plan, steps):
        real(self, plan, min(steps, 2))
        return given.get("by_plan", lambda plan: 1)(plan) * given[plan.xla_reach]

    monkeypatch.setattr(race.Race, "_step_ms", step_ms)
    return given


def test_the_fastest_plan_wins_and_is_remembered_by_structure(times):
    times["update"] = 3.0
    first, again = chosen(classifier()), chosen(classifier())
    assert (first.how, first.plan.xla_reach) == ("measured", "update")
    assert (again.how, again.plan, again.trials) == ("remembered", first.plan, [])
    assert chosen(classifier(layers.ReLU()), ["compile.jit_compile=true"]).plan.xla_reach == "block"


@pytest.mark.parametrize(
    "damage",
    [
        "{",
        "[]",
        '{"xla_reach": "warp", "rewrites": [], "precision": null}',
        '{"xla_reach": null, "rewrites": [], "precision": "mixed_bfloat16"}',
    ],
)
def test_a_damaged_cache_is_only_a_miss(times, damage):
    pins = ["compile.jit_compile=false", "compile.cache_dir=cache"]
    chosen(classifier(layers.Dropout(0.1)), pins)
    [file] = Path("cache").iterdir()
    file.write_text(damage)
    assert chosen(classifier(layers.Dropout(0.1)), pins).how == "measured"


def test_a_small_gain_does_not_outweigh_a_simpler_plan(times):
    times.update({None: 5.1, "update": 5.05})
    assert str(chosen(classifier()).plan) == "graph"


def test_a_short_run_goes_straight_to_a_guess():
    choice = chosen(classifier(), epochs=2)
    assert (choice.how, choice.plan.jit_compile, len(choice.trials)) == ("guessed", False, 1)


def test_no_race_is_run_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**8))
    choice = chosen(classifier())
    assert (choice.how, len(choice.trials)) == ("guessed", 1)


@pytest.mark.parametrize(("times_held", "fits"), [(1.8, False), (2.2, True)])
def test_a_job_s_memory_limit_counts_though_the_host_has_more(monkeypatch, times_held, fits):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**13))
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(int(times_held * psutil.Process().memory_info().rss / 2**20)))
    assert memory.can_double() == fits


@pytest.mark.parametrize(
    ("membership", "files", "slurm", "mebibytes"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 3 * 2**20}, {}, 3),
        ("5:cpu:/other\n4:memory:/job", {"memory/memory.limit_in_bytes": 5 * 2**20}, {"SLURM_MEM_PER_NODE": "9"}, 5),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "2", "SLURM_CPUS_ON_NODE": "4"}, 8),
        ("0::/", {"memory.max": "max"}, {"SLURM_MEM_PER_NODE": "0"}, float("inf")),
    ],
)
def test_the_memory_limit_is_the_least_of_the_cgroups_and_slurm_s(monkeypatch, membership, files, slurm, mebibytes):
    for name, text in {"membership": membership, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "MEMBERSHIPS", Path("membership"))
    monkeypatch.setattr(memory, "CGROUPS", Path())
    for name, value in slurm.items():
        monkeypatch.setenv(name, value)
    assert memory.limit() == mebibytes * 2**20


def test_xla_s_convolutions_are_not_raced_on_a_cpu(times):
    model = keras.Sequential([keras.Input((6, 1)), layers.Conv1D(8, 3), layers.GlobalMaxPool1D(), layers.Dense(1)])
    model.compile("sgd", "mse")
    x, y = classes(32)
    assert {trial.plan.xla_reach for trial in chosen(model, data=(x[..., None], y)).trials} == {None, "update"}


def test_a_deterministic_choice_ignores_times_and_the_cache(times):
    times["block"] = 1000.0
    chosen(classifier())
    assert chosen(classifier(), ["deterministic=true"]).plan.xla_reach == "block"


def test_tuning_leaves_no_trace(times):
    def train(overrides):
        model = seeded(lambda: classifier(layers.BatchNormalization(), layers.Dropout(0.3)))
        stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model, "stop_training", True))
        data = tf.data.Dataset.from_tensor_slices(classes()).batch(8)
        return model, fit(
            model, data, epochs=LONG, callbacks=[stop], overrides=[*overrides, *replicas(2), "compile.rewrites=false"]
        )

    times[None] = 1.0
    (tuned, history), (pinned, expected) = train(["run_dir=run"]), train(GRAPH)
    assert summary("run")["tuning"]["how"] == "measured"
    assert history == expected
    assert_same_weights(tuned, pinned, 0)


@pytest.mark.parametrize("users_strategy", [False, True])
def test_an_xla_winner_is_checked_on_several_replicas(times, users_strategy):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope() if users_strategy else tf.name_scope(""):
        model = classifier()
    choice = chosen(model, replicas(2))
    assert choice.plan.xla_reach == "step"
    assert [trial.deviation for trial in choice.trials if trial.verdict == "chosen"] == [pytest.approx(0, abs=1e-4)]


def test_a_fast_plan_with_wrong_gradients_is_out(times, monkeypatch):
    [rewrite] = [one for one in rewrites.ALL if one.name == "fused_layer_norm"]
    wrong = replace(rewrite, replacement=lambda layer, target, own, x: own(0.5 * x + 0.5 * tf.stop_gradient(x)))
    monkeypatch.setattr(rewrites, "ALL", (wrong,))
    times["by_plan"] = lambda plan: 0.1 if plan.rewrites else 1
    choice = chosen(classifier(layers.LayerNormalization()), ["compile.jit_compile=false"])
    assert choice.plan.rewrites == ()
    assert [trial.outcome for trial in choice.trials] == ["out: its gradients differ from the reference", "chosen"]


def test_random_layers_do_not_count_against_xla(times):
    class Sampling(layers.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(0)

        def call(self, x):
            return x + keras.random.normal(keras.ops.shape(x), seed=self.seeds)

    choice = chosen(
        classifier(Sampling(), layers.Dropout(0.5), layers.GaussianDropout(0.5)), ["compile.jit_compile=true"]
    )
    assert [trial.deviation for trial in choice.trials if trial.verdict == "chosen"] == [pytest.approx(0, abs=1e-4)]


def test_a_plan_that_cannot_compile_is_dropped_with_its_reason(times):
    from user_project import Stringy

    choice = chosen(classifier(Stringy(name="stringy")))
    assert choice.plan.xla_reach == "update"
    assert "in layer stringy" in choice.trials[0].reason


@pytest.mark.parametrize(
    ("features", "asked", "lowered"),
    [(["avx512_bf16"], "auto", True), (["avx2"], "auto", False), (["avx512_bf16"], "null", False)],
)
def test_precision_is_lowered_only_when_asked_and_fast(times, monkeypatch, features, asked, lowered):
    monkeypatch.setattr(hardware, "cpu_features", lambda: features)
    times["by_plan"] = lambda plan: 0.5 if plan.precision else 1
    plan = chosen(classifier(), [*GRAPH, f"compile.precision={asked}"]).plan
    assert plan.precision == ("mixed_bfloat16" if lowered else None)


def test_xla_is_not_tried_on_shapes_that_keep_changing():
    model = keras.Sequential([keras.Input((None, 2)), layers.GlobalAveragePooling1D(), layers.Dense(1)])
    model.compile("sgd", "mse")
    data = tf.data.Dataset.range(1, 9).map(lambda n: (tf.ones([2, n, 2]), tf.ones([2])))
    assert not any(trial.plan.jit_compile for trial in chosen(model, data=(data, None)).trials)


def test_tune_prints_every_candidate_and_overrides_that_pin_the_winner(cli):
    out = cli("tune", "model.widths=[8]", "train.batch_size=479", "compile.threads=null", "run_dir=tuned").out
    report = json.loads(Path("tuned/tune.json").read_text())
    assert all(
        word in out for word in ("compile s", "speed-up", "deviation", "break-even", "XLA block", "compile.threads=")
    )
    assert all(
        trial["deviation"] < 0.5 for trial in report["trials"] if trial["step_ms"] and trial["deviation"] is not None
    )
    assert not list(Path("tuned").glob("*.keras"))
    [winner] = [trial for trial in report["trials"] if trial["verdict"] == "chosen"]
    cli(
        "model.widths=[8]",
        *(pin for pin in report["overrides"] if "threads" not in pin and "flags" not in pin),
        "train.steps=1",
        "run_dir=run",
    )
    assert summary("run")["effective"]["xla_reach"] == winner["plan"]["xla_reach"]
    assert "(remembered)" in cli("model.widths=[8]", "train.batch_size=479").out


def test_the_plans_that_lost_are_freed(times, monkeypatch):
    graphs, keep = [], Step._keep_graph

    def noting(step):
        keep(step)
        graphs.append(weakref.ref(tf.compat.v1.get_default_graph()))

    monkeypatch.setattr(Step, "_keep_graph", noting)
    times[None] = 1.0
    model = classifier(layers.LayerNormalization())
    choice = chosen(model)
    assert choice.trials[0].plan.rewrites and choice.trials[0].verdict is race.Verdict.DROPPED
    assert graphs[0]() is None


def test_a_model_that_rounding_alone_moves_is_allowed_to_deviate():
    def allowed(depth):
        keras.utils.set_random_seed(0)
        # Each of these layers multiplies a small error by about two.
        model = classifier(
            *(layers.Lambda(lambda x: 2 * x * x - 1) if n else layers.Activation("tanh") for n in range(depth))
        )
        _, ready = prepared(model, batch_size=32)
        return Checker(ready).allows(Plan(), deviation=0.1)

    assert (allowed(2), allowed(22)) == (False, True)
