"""The tuner's decisions. Where one depends on time, the `clock` fixture gives the times."""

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
from trainer.engine.program import Program
from trainer.engine.step import Step
from trainer.tuning import survey
from trainer.tuning.checking import Checker
from trainer.tuning.duel import Duel
from trainer.tuning.standings import Standings
from trainer.tuning.trials import Trial

LONG = 10**8
NO_REWRITES = ["compile.rewrites=false"]


class TwoFaced(layers.Layer):
    def call(self, x):
        compiled = tf.__internal__.get_enclosing_xla_context() is not None
        return 0.5 * x + 0.5 * tf.stop_gradient(x) if compiled else x


def stop_after(epochs):
    class Stop(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.stop_training = epoch + 1 == epochs

    return {"epochs": LONG, "callbacks": [Stop()]}


def test_the_fastest_plan_wins_and_is_remembered_by_structure(clock):
    clock.ms["update"] = 3.0
    first = tuned(classifier(), NO_REWRITES, epochs=80)
    assert (first.how, first.leader.plan.xla_reach, clock.ran[0]) == ("measured", "update", Plan())
    assert sum(trial.steps for trial in first.trials.values()) == 320
    clock.ran.clear()
    again = tuned(classifier(), NO_REWRITES, **stop_after(2))
    assert (again.how, set(clock.ran), len(again.trials)) == ("remembered", {first.leader.plan}, 1)
    assert tuned(classifier(layers.ReLU()), ["compile.jit_compile=true"]).leader.plan.xla_reach == "block"


def test_a_run_that_is_planned_long_starts_at_once_and_spends_nothing_before_time_has_passed(clock):
    clock.passed = 0.0
    found = tuned(classifier(layers.LayerNormalization()), **stop_after(20))
    assert (found.how, list(found.trials), found.spent) == ("guessed", [Plan()], 0)
    assert not Path(".cache").exists()


def test_the_budget_is_a_tenth_of_the_time_that_has_passed():
    standings = Standings(Trial(Plan()), Plan(), "guessed", passed=30.0, spent=2.0)
    assert [standings.can_afford(3.0, now) for now in (19.0, 21.0)] == [False, True]


def test_the_next_run_goes_on_from_the_plans_that_were_beaten(clock):
    clock.ms |= {"block": 5000.0, "update": 10.0}
    first = tuned(classifier(), NO_REWRITES, **stop_after(2))
    assert [plan.xla_reach for plan, trial in first.trials.items() if trial.verdict] == ["block"]
    clock.ran.clear()
    second = tuned(classifier(), NO_REWRITES, **stop_after(40))
    assert (clock.reaches, second.leader.plan.xla_reach) == ({None, "update"}, "update")


def test_a_remembered_plan_is_not_compiled_for_a_run_that_would_end_before_it_pays(clock):
    tuned(classifier(), NO_REWRITES)
    [file] = Path(".cache").rglob("*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pays_after": 100}))
    clock.passed = 0.0
    ways = [{"epochs": 2}, stop_after(2), stop_after(2)]
    assert [tuned(classifier(), NO_REWRITES, **way).how for way in ways] == ["guessed", "remembered", "guessed"]


def test_other_code_in_the_same_structure_is_not_remembered(clock):
    tuned(classifier(layers.Lambda(lambda x: x * 2)), NO_REWRITES)
    clock.passed = 0.0
    assert tuned(classifier(layers.Lambda(lambda x: x * 3)), NO_REWRITES).how == "guessed"


def test_sequences_of_any_length_are_remembered_by_the_model_s_code_too(clock):
    def how(function):
        stack = [layers.Lambda(function), layers.Dropout(0.1), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        model = keras.Sequential([keras.Input((None, 2)), *stack])
        model.compile("sgd", "mse")
        data = tf.data.Dataset.range(1, 9).map(lambda n: (tf.ones([2, n, 2]), tf.ones([2])))
        return tuned(model, data=(data,), batch_size=None, epochs=9).how

    assert how(lambda x: x * 2) == "measured"
    clock.passed = 0.0
    assert [how(lambda x: x * 2), how(lambda x: x * 3)] == ["remembered", "guessed"]


@pytest.mark.parametrize(
    "damage", ["{", "[]", {"leader": {"xla_reach": "warp"}}, {"pays_after": "soon"}, {"beaten": 3}], ids=str
)
def test_a_damaged_cache_is_only_a_miss(clock, damage):
    pins = ["compile.jit_compile=false", "compile.cache_dir=cache"]
    tuned(classifier(layers.Dropout(0.1)), pins, epochs=8)
    [file] = Path("cache").iterdir()
    file.write_text(damage if isinstance(damage, str) else json.dumps(json.loads(file.read_text()) | damage))
    assert tuned(classifier(layers.Dropout(0.1)), pins, epochs=8).how == "measured"


def test_a_cache_that_cannot_be_written_is_no_error(clock):
    Path("file").touch()
    assert tuned(classifier(), ["compile.cache_dir=file/cache", *NO_REWRITES]).leader.plan.xla_reach == "block"


def test_a_small_gain_does_not_outweigh_a_simpler_plan(clock):
    clock.ms |= {None: 51.0, "update": 50.5}
    found = tuned(classifier())
    assert (found.how, str(found.leader.plan)) == ("measured", "graph")


def test_no_plan_is_tried_when_memory_is_short(clock, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**8))
    found = tuned(classifier())
    assert (found.how, len(found.trials), "memory" in found.notes[0]) == ("guessed", 1, True)


@pytest.mark.parametrize(
    ("megabytes", "with_xla", "tries_a_graph", "leaves_some"),
    [
        ([2000, 2150], 1, True, True),
        ([2000, 2300], 1, False, True),
        ([4000, 4100], 2, True, False),
        ([1000, 1400], 2, True, False),
        ([1000, 1400, 1650], 2, True, True),
    ],
    ids=["room for a graph", "no room", "large", "small", "small and growing"],
)
def test_plans_that_would_add_a_fifth_to_the_peak_are_left_to_the_next_run(
    clock, megabytes, with_xla, tries_a_graph, leaves_some
):
    clock.peaks = iter(2**20 * peak for peak in megabytes + megabytes[-1:] * 9)
    clock.ms[None], clock.by_plan = 100.0 if megabytes[2:] else 10.0, lambda plan: 0.5 if plan.rewrites else 1
    first = tuned(classifier(layers.LayerNormalization()), ["compile.kernels=false"], epochs=60)
    assert sum(plan.jit_compile for plan in first.trials) == with_xla
    assert any(plan.rewrites and not plan.jit_compile for plan in first.trials) == tries_a_graph
    assert any("left to a later run" in note for note in first.notes) == leaves_some
    clock.peaks = iter([])
    second = tuned(classifier(layers.LayerNormalization()), ["compile.kernels=false"], epochs=60)
    assert any(plan.jit_compile for plan in second.trials.keys() - first.trials.keys()) == leaves_some


RELEASING = """
import json, sys, numpy as np, tensorflow as tf
from trainer.devices import freed_memory, memory

size = int(sys.argv[1])
freed_memory.trim()
tensors = [tf.fill([size + n % 60], float(n)) for n in range(60 * 2**20 // size)]
kept = tensors[::-10]
before = memory.held()
tensors.clear()
answers = [freed_memory.release_tensors() for _ in range(2)]
print(json.dumps([answers, before - memory.held(), [np.unique(one).tolist() for one in kept]]))
"""


@pytest.mark.parametrize("has_pool", [True, False])
def test_idle_pages_go_back_to_the_system_and_live_tensors_stay_whole(process, monkeypatch, has_pool):
    """The pool comes with oneDNN, which TensorFlow turns on by itself on some processors only."""
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", str(int(has_pool)))
    size = 2**20 if has_pool else 2**14  # glibc returns a large block by itself
    answers, freed, kept = json.loads(process(size, program=("-c", RELEASING)).out)
    assert answers == [True, False]
    assert freed > 0.6 * 54 * 4 * 2**20
    assert kept == [[n] for n in range(60 * 2**20 // size)[::-10]]


def test_a_step_that_had_to_fetch_its_memory_is_not_timed():
    duel = Duel(Trial(Plan(), step_ms=100.0), Trial(Plan(xla_reach="step")))
    duel.note(1, 0.09, compiled=False)
    duel.is_cold = True
    assert duel.block_seconds == 0
    duel.note(1, 5.0, compiled=False)
    duel.note(1, 0.125, compiled=False)
    assert (duel.leader.step_ms, duel.plan) == (125.0, duel.challenger.plan)


def test_a_plan_that_is_timed_in_a_process_of_its_own_is_checked_there():
    config, ready = prepared(classifier(TwoFaced()))
    assert survey.time_alone(config.compile, ready, Plan(xla_reach="step")).verdict == "out"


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


def test_xla_s_convolutions_are_not_tried_on_a_cpu(clock):
    model = keras.Sequential([keras.Input((6, 1)), layers.Conv1D(8, 3), layers.GlobalMaxPool1D(), layers.Dense(1)])
    model.compile("sgd", "mse")
    x, y = classes(32)
    tuned(model, data=(x[..., None], y))
    assert clock.reaches == {None, "update"}


def test_a_deterministic_choice_ignores_times_and_the_cache(clock):
    clock.ms["block"] = 1000.0
    tuned(classifier())
    clock.ran.clear()
    tuned(classifier(), ["deterministic=true"], **stop_after(20))
    assert clock.reaches == {"block"}


class Noisy(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds, self.calls = keras.random.SeedGenerator(), tf.Variable(0.0, trainable=False)

    def call(self, x, training=False):
        if not training:
            return x
        self.calls.assign_add(1.0)
        shape, seed = keras.ops.shape(x), self.seeds
        signs = keras.ops.cast(keras.random.randint(shape, -1, 2, seed=seed), "float32")
        return x + 0.1 * keras.random.normal(shape, seed=seed) * signs + keras.random.uniform(shape) / self.calls


def busy():
    return classifier(layers.BatchNormalization(), layers.Dropout(0.3), Noisy(), optimizer=keras.optimizers.SGD(0.02))


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_through_many_plans_with_random_layers_is_keras_s(clock, stream):
    x, y = classes(36)
    data = {"x": tf.data.Dataset.from_tensor_slices((x, y)).batch(8)} if stream else {"x": x, "y": y, "batch_size": 8}
    ours, _ = assert_like_keras(busy, lambda: data | {"epochs": 30, "validation_data": (x, y)}, [], 2e-4)
    assert len(set(clock.ran)) >= 4
    assert ours.layers[3].calls.numpy() == int(ours.optimizer.iterations) == 150


@pytest.mark.parametrize("more", [replicas(2), ["train.accumulation_steps=3"]], ids=["replicas", "accumulation"])
def test_plans_change_between_updates_on_every_replica(clock, more):
    def train(overrides):
        model = seeded(lambda: classifier(layers.BatchNormalization(), layers.Dropout(0.3), optimizer="sgd"))
        return model, fit(model, *classes(60), batch_size=8, epochs=12, overrides=[*overrides, *more])

    (ours, history), (pinned, expected) = train([]), train(GRAPH)
    assert "step" in clock.reaches
    assert_same_history(history, expected)
    assert_same_weights(ours, pinned, 1e-4)


def test_a_challenger_is_checked_under_the_user_s_strategy(clock):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()).scope():
        model = classifier()
    leader = tuned(model, epochs=8).leader
    assert (leader.plan.xla_reach, leader.deviation) == ("step", pytest.approx(0, abs=1e-4))


def test_a_change_that_keras_s_trace_would_not_see_is_not_taken_up_by_a_challenger(clock):
    scale = {}

    def make():
        scale["by"] = 1.0
        return classifier(layers.Lambda(lambda x: x * scale["by"]))

    def arguments():
        scale["by"], clock.passed = 1.0, 0.0

        def change(epoch, logs):
            scale["by"], clock.passed = 1.001, 3600.0

        return {
            "x": classes()[0],
            "y": classes()[1],
            "batch_size": 8,
            "epochs": 9,
            "callbacks": [keras.callbacks.LambdaCallback(on_epoch_end=change)],
        }

    assert_like_keras(make, arguments, ["run_dir=run"])
    assert clock.reaches == {None}
    assert "without a new compile" in summary("run")["tuning"]["notes"][0]


@pytest.mark.parametrize("overrides", [[], ["deterministic=true"], [*GRAPH, "compile.rewrites=true"]], ids=str)
def test_a_rewrite_whose_gradient_is_a_thousandth_off_never_trains(clock, monkeypatch, overrides):
    [rewrite] = [one for one in rewrites.ALL if one.name == "fused_layer_norm"]
    wrong = replace(rewrite, replacement=lambda layer, target, own, x: own(0.999 * x + 0.001 * tf.stop_gradient(x)))
    monkeypatch.setattr(rewrites, "ALL", (wrong,))
    clock.by_plan = lambda plan: 0.1 if plan.rewrites else 1
    data = dict(zip("xy", classes(), strict=True), batch_size=8, epochs=9)
    pins = ["compile.jit_compile=false", "run_dir=run", *overrides]
    assert_like_keras(
        lambda: classifier(layers.LayerNormalization(name="normal"), optimizer="sgd"), lambda: data, pins, 2e-6
    )
    assert summary("run")["effective"]["rewrites"] == []
    assert "fused_layer_norm is off in layer normal" in summary("run")["tuning"]["notes"][0]


def test_a_plan_whose_whole_step_differs_never_trains(clock):
    found = tuned(classifier(TwoFaced()), NO_REWRITES)
    assert clock.reaches == {None, "update"}
    assert found.trials[Plan(xla_reach="block")].outcome == "out: its gradients differ from the reference"


def test_a_plan_that_cannot_compile_is_dropped_with_its_reason_and_loses_no_batch(clock):
    from user_project import Stringy

    def arguments():
        x, y = classes(400)
        return {"x": ((x[n : n + 8], y[n : n + 8]) for n in range(0, 400, 8)), "steps_per_epoch": 5, "epochs": 10}

    assert_like_keras(lambda: classifier(Stringy(name="stringy")), arguments, ["run_dir=run"])
    assert summary("run")["effective"]["xla_reach"] == "update"
    assert "in layer stringy" in summary("run")["tuning"]["trials"][1]["verdict"]
    assert "plan     XLA update (measured)" in Path("run/train.log").read_text()


@pytest.mark.parametrize(
    ("features", "asked", "lowered"),
    [(["avx512_bf16"], "auto", True), (["avx2"], "auto", False), (["avx512_bf16"], "null", False)],
)
def test_precision_is_lowered_only_when_asked_and_fast(clock, monkeypatch, features, asked, lowered):
    monkeypatch.setattr(hardware, "cpu_features", lambda: features)
    clock.by_plan = lambda plan: 0.5 if plan.precision else 1
    plan = tuned(classifier(layers.Dropout(0.5)), [*GRAPH, f"compile.precision={asked}"]).leader.plan
    assert plan.precision == ("mixed_bfloat16" if lowered else None)


def test_xla_is_not_tried_on_shapes_that_keep_changing(clock):
    model = keras.Sequential([keras.Input((None, 2)), layers.GlobalAveragePooling1D(), layers.Dense(1)])
    model.compile("sgd", "mse")
    data = tf.data.Dataset.range(1, 9).map(lambda n: (tf.ones([2, n, 2]), tf.ones([2])))
    assert not any(plan.jit_compile for plan in tuned(model, data=(data,), batch_size=None, epochs=5).trials)


def test_the_leader_takes_over_short_batches_and_validation_once_that_pays(clock, monkeypatch):
    ran, run = [], Program.run
    monkeypatch.setattr(
        Program, "run", lambda one, *given: ran.append((one.plan, one.step.training)) or run(one, *given)
    )
    clock.ms |= {None: 2000.0, "update": 1000.0}
    tuned(classifier(), NO_REWRITES, classes(36), validation_data=classes(8))
    assert (Plan(), False) in ran[:8]
    assert set(ran[-6:]) == {(Plan(xla_reach="block"), True), (Plan(xla_reach="block"), False)}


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


def test_the_plans_that_lost_are_freed(clock, monkeypatch):
    graphs, keep = [], Step._keep_graph

    def noting(step):
        keep(step)
        graphs.append(weakref.ref(tf.compat.v1.get_default_graph()))

    monkeypatch.setattr(Step, "_keep_graph", noting)
    clock.ms[None] = 10.0
    model = classifier(layers.LayerNormalization())
    assert len(tuned(model).trials) == len(graphs) > 2
    assert [graph() is not None for graph in graphs] == [True] + [False] * (len(graphs) - 1)


def test_a_model_that_rounding_alone_moves_is_allowed_to_deviate():
    def allowed(depth):
        keras.utils.set_random_seed(0)
        # Each of these layers multiplies a small error by about two.
        model = classifier(
            *(layers.Lambda(lambda x: 2 * x * x - 1) if n else layers.Activation("tanh") for n in range(depth))
        )
        _, ready = prepared(model, batch_size=32)
        return Checker(ready).allows(Plan(xla_reach="step"), Plan(), deviation=0.1)

    assert (allowed(2), allowed(22)) == (False, True)
