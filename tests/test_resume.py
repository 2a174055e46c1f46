"""A run that is stopped, in whatever way, goes on to the weights that it would have reached."""

import os
import resource
import shutil
import signal
from pathlib import Path

import filelock
import keras
import numpy as np
import pytest
from support import *

from trainer.errors import BadInput
from trainer.run import resuming
from trainer.storage import checkpoints

BUSY = ["train.batch_size=16", "train.accumulation_steps=2", "optimizer.use_ema=true", "deterministic=true"]
BUSY += [
    "schedule._target_=keras.optimizers.schedules.InverseTimeDecay",
    "+schedule.decay_steps=5",
    "+schedule.decay_rate=1",
]
SHORT = [*custom("busy"), *GRAPH, "train.batch_size=32", "train.epochs=3", "run_dir=run"]


def newest(run="run"):
    return checkpoints.listed(Path(run, "checkpoints"))[-1]


@pytest.mark.parametrize(
    ("data", "plan"),
    [
        ("arrays", GRAPH),
        ("arrays", [*XLA, *replicas(3)]),
        ("stream", XLA),
        ("stream", [*GRAPH, "compile.precision=mixed_float16"]),
    ],
    ids=["graph", "mirrored", "stream", "float16"],
)
def test_a_moved_run_resumes_mid_epoch_bit_for_bit(cli, data, plan):
    common = [*custom("busy", data), *BUSY, *plan]
    cli(*common, "train.epochs=4", "run_dir=whole")
    stop = 2 * summary("whole")["steps"] // 4 + 4
    cli(*common, f"train.steps={stop}", "run_dir=part")
    shutil.move("part", "moved")
    cli("resume", "moved", "train.epochs=4")
    np.testing.assert_array_equal(saved_weights("moved"), saved_weights("whole"))
    assert summary("moved")["resumed_from_step"] == stop
    assert summary("moved")["metrics"] == pytest.approx(summary("whole")["metrics"])


def test_resuming_may_change_the_plan_and_the_devices(cli):
    cli(*GRAPH, "train.steps=12", "run_dir=whole")
    cli(*GRAPH, "train.steps=5", "run_dir=run")
    cli("resume", "run", "train.steps=12", *XLA, *replicas(2))
    np.testing.assert_allclose(saved_weights("run"), saved_weights("whole"), atol=1e-4)
    assert (summary("run")["effective"]["jit_compile"], len(summary("run")["devices"])) == (True, 2)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_saves_and_the_same_command_goes_on(cli, name):
    command = [*SHORT[:-1], at_epoch(1, signal_name=name), "train.patience=5", "train.keep_best=true"]
    result = cli(*command, "run_dir=my run", status=128 + getattr(signal, name))
    assert "trainer resume 'my run'" in result.err
    stopped = summary("my run")
    assert stopped["status"] == "interrupted"
    cli(*command, "run_dir=my run")
    cli(*command, "run_dir=whole")
    assert summary("my run")["resumed_from_step"] == stopped["steps"]
    np.testing.assert_array_equal(saved_weights("my run"), saved_weights("whole"))


def test_a_second_ctrl_c_does_not_wait(process):
    process(*SHORT, at_epoch(1, signal_name="SIGINT+SIGINT"), status=-signal.SIGINT)
    assert not Path("run/model.keras").exists()


def test_a_killed_run_resumes_without_doubled_steps(process, cli):
    command = [*SHORT[:-1], "checkpoint.every_steps=5", at_epoch(2, signal_name="SIGKILL")]
    process(*command, "run_dir=run", status=-signal.SIGKILL)
    cli("resume", "run")
    cli(*command, "run_dir=whole")
    assert summary("run")["resumed_from_step"] == 10
    np.testing.assert_array_equal(saved_weights("run"), saved_weights("whole"))
    assert [step for step, _ in scalars("run")["validation/loss"]] == [6, 12, 18]
    assert len(checkpoints.listed(Path("run/checkpoints"))) == 2


def test_random_kills(process):
    result = process(
        "--kills", "2", "--cases", "xla-stream", program=(str(REPOSITORY / "experiments/kill_and_resume.py"),)
    )
    assert "2 kills, 0 mismatches" in result.out


def test_fit_resumes_with_its_callbacks_and_history():
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == crash_at:
                raise RuntimeError("crash")

    def train(run):
        model, (x, y) = seeded(lambda: classifier(keras.layers.Dropout(0.2))), classes()
        steering = [
            keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True),
            keras.callbacks.ReduceLROnPlateau(patience=2),
            keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9),
        ]
        arguments = {"validation_data": (x, (y + 1) % 3), "batch_size": 8, "epochs": 30, "shuffle": True}
        overrides = [*GRAPH, f"run_dir={run}", "checkpoint.every_steps=7"]
        return model, fit(model, x, y, **arguments, callbacks=[*steering, Crash()], overrides=overrides)

    crash_at = 3
    with pytest.raises(RuntimeError, match="crash"):
        train("run")
    assert summary("run")["status"] == "failed"
    crash_at = None
    (resumed, history), (whole, expected) = train("run"), train("whole")
    assert summary("run")["resumed_from_step"] == 14
    assert history == expected
    assert len(history["loss"]) < 30
    assert_same_weights(resumed, whole, 0)
    assert_same_weights(train("run")[0], whole, 0)


@pytest.mark.parametrize(
    ("make", "data", "part"),
    [
        (lambda: classifier(keras.layers.ReLU()), classes(), "model"),
        (lambda: classifier(optimizer="sgd"), classes(), "optimizer"),
        (lambda: classifier(optimizer=keras.optimizers.Adam(0.5)), classes(), "learning rate"),
        (classifier, (classes()[0] + 1, classes()[1]), "data"),
    ],
)
def test_fit_refuses_another_run_s_folder(make, data, part):
    fit(classifier(), *classes(), overrides=["run_dir=run"])
    before = summary("run")
    with pytest.raises(trainer.BadInput, match=f"another {part}"):
        fit(make(), *data, overrides=["run_dir=run"])
    assert summary("run") == before


def test_a_folder_is_never_taken_from_its_owner(cli):
    cli(*SHORT)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert "optimizer._target_" in cli("resume", "run", "optimizer=sgd", status=2).err
    assert "train.batch_size" in cli(*SHORT, "train.batch_size=8", status=2).err
    assert "trainer resume run train.epochs" in cli(*SHORT, "train.epochs=9", status=2).err
    with filelock.FileLock("run/.lock"):
        assert "Another process" in cli("resume", "run", status=2).err
    assert before == {path: path.read_bytes() for path in before}
    Path("mine").mkdir()
    Path("mine/model.keras").write_text("precious")
    assert "holds model.keras" in cli("run_dir=mine", status=2).err


def test_running_a_finished_command_again_changes_no_result(cli):
    cli(*SHORT, "optimizer.use_ema=true")
    weights, before = saved_weights("run"), summary("run")
    cli(*SHORT, "optimizer.use_ema=true")
    np.testing.assert_array_equal(saved_weights("run"), weights)
    assert all(summary("run")[key] == before[key] for key in ("status", "steps", "metrics", "step_ms"))


@pytest.mark.parametrize("file", ["tensors.data-00000-of-00001", "tensors.index", "record.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(cli, file):
    cli(*SHORT, "checkpoint.every_steps=4")
    weights, damaged = saved_weights("run"), newest() / file
    contents = bytearray(damaged.read_bytes())
    contents[len(contents) // 2] ^= 1
    damaged.write_bytes(contents)
    assert "is damaged" in cli("resume", "run").out
    assert summary("run")["resumed_from_step"] == 16
    np.testing.assert_array_equal(saved_weights("run"), weights)


@pytest.mark.parametrize("mode", [EAGER, GRAPH, reach("block"), [*XLA, *replicas(2)]], ids=str)
def test_divergence_stops_at_its_step_and_keeps_the_last_good_state(mode):
    def make():
        return classifier(keras.layers.BatchNormalization())

    (x, y), ours, good = classes(), seeded(make), seeded(make)
    x[17] = np.nan
    with pytest.raises(trainer.Diverged, match=r"at step 5\..*learning rate"):
        fit(ours, x, y, batch_size=4, overrides=[*mode, "run_dir=run", "checkpoint.every_steps=3"])
    fit(good, x[:16], y[:16], batch_size=4, overrides=mode)
    assert_same_weights(ours, good, 0)
    assert_same_weights(keras.saving.load_model("run/model.keras"), good, 0)
    assert (summary("run")["status"], newest().name) == ("diverged", "step-000000000003")


def test_endless_overflow_is_divergence():
    model = line(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))
    with pytest.raises(trainer.Diverged, match=r"every loss scale.*step 32"):
        fit(model, column(*[np.inf] * 50), column(*[1] * 50), batch_size=1)
    assert slope(model) == 0


def test_an_own_step_that_diverges_saves_nothing_bad():
    class Own(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    model = Own([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(trainer.Diverged):
        fit(
            model,
            column(1, 1, np.nan, 1),
            column(1, 1, 1, 1),
            batch_size=1,
            overrides=["run_dir=run", "checkpoint.every_steps=1"],
        )
    assert newest().name == "step-000000000002"
    assert not Path("run/model.keras").exists()


def test_a_full_disk_leaves_the_last_checkpoint_intact(cli, process):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    cli(*GRAPH, "train.steps=5", "run_dir=run")
    result = process("resume", "run", "train.steps=9", preexec_fn=limit_file_size, status=1)
    assert "error: Cannot write to run: File too large" in result.err
    assert "Traceback" not in result.err
    assert summary("run")["status"] == "failed"
    cli("resume", "run")
    assert (summary("run")["resumed_from_step"], summary("run")["steps"]) == (5, 9)


def with_lora(seed, epochs, folder="run", **more):
    model = seeded(lambda: classifier(keras.layers.Dense(8, "tanh", lora_rank=2, name="adapted")), seed)
    keras.utils.set_random_seed(0)
    overrides = [*GRAPH, f"run_dir={folder}", "checkpoint.every_steps=2"]
    fit(model, *classes(), batch_size=8, epochs=epochs, overrides=overrides, **more)
    return model


@pytest.fixture
def any_frozen_weight_is_large(monkeypatch):
    monkeypatch.setattr(resuming, "LEAST_FROZEN_VALUES", 1)


def test_frozen_weights_are_stored_once_and_read_only_if_the_script_has_others(any_frozen_weight_is_large):
    with_lora(0, 1)
    [shared] = Path("run/checkpoints").glob("frozen-*")
    assert [shape for _, shape in tf.train.list_variables(str(shared / "tensors"))] == [[8, 8]]
    assert [8, 8] not in [shape for _, shape in tf.train.list_variables(str(newest() / "tensors"))]
    assert_same_weights(with_lora(1, 2), with_lora(0, 2, "two"), 0)

    (shared / "tensors.index").write_text("damaged")
    with pytest.raises(BadInput, match=r"frozen-.* is missing or damaged"):
        with_lora(1, 3)
    assert_same_weights(with_lora(0, 3), with_lora(0, 3, "three"), 0)


def test_frozen_weights_that_no_checkpoint_refers_to_are_removed(any_frozen_weight_is_large):
    class Shrinking(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            [kernel] = self.model.get_layer("adapted").non_trainable_weights
            kernel.assign(kernel / 2)

    with_lora(0, 2, callbacks=[Shrinking()])
    assert len(list(Path("run/checkpoints").glob("frozen-*"))) == 1
    resumed, whole = (with_lora(0, 3, folder, callbacks=[Shrinking()]) for folder in ("run", "whole"))
    assert_same_weights(resumed, whole, 0)


def test_an_unwritable_folder(cli):
    Path("file").touch()
    assert "Cannot write to file/run" in cli("run_dir=file/run", status=2).err


def test_running_out_of_memory(cli):
    command = [*custom("with_layer"), "+model.kind=Greedy", at_epoch(1), "checkpoint.every_steps=3", *SHORT[4:]]
    assert "Out of memory. Lower train.batch_size" in cli(*command, status=1).err
    assert (summary("run")["status"], newest().name) == ("failed", "step-000000000006")


def test_an_exception_in_the_data_keeps_its_cause(cli):
    with pytest.raises(Exception, match="the data is gone"):
        cli(*custom("busy", "stream"), "+data.fails_at=2", at_epoch(1), "checkpoint.every_steps=7", *SHORT[4:])
    assert summary("run")["status"] == "failed"
    os.remove("armed")
    cli("resume", "run")
    assert (summary("run")["resumed_from_step"], summary("run")["steps"]) == (7, 21)


def test_format_1_still_resumes(cli):
    """tests/format_1 was stopped at step 10 of this same command."""
    shutil.copytree(REPOSITORY / "tests/format_1", "run")
    assert "accuracy" in cli("evaluate", "run").out
    cli("resume", "run", "train.steps=30")
    cli("model.widths=[4]", *GRAPH, "train.keep_best=true", "train.steps=30", "run_dir=whole")
    assert summary("run")["resumed_from_step"] == 10
    np.testing.assert_allclose(saved_weights("run"), saved_weights("whole"), atol=1e-5)


def test_a_newer_format_is_refused(cli):
    Path("run").mkdir()
    Path("run/summary.json").write_text('{"format": 2}')
    for command in ("resume", "evaluate", "compare"):
        assert "Upgrade trainer" in cli(command, "run", status=2).err


def test_a_run_records_no_secret_and_still_resumes(cli, monkeypatch):
    def holding(secret):
        return [path for path in Path().rglob("*") if path.is_file() and secret in path.read_bytes()]

    command = [*SHORT, "data._target_=user_project.protected", "+data.token=${oc.env:SERVICE_TOKEN}"]
    monkeypatch.setenv("SERVICE_TOKEN", "expired")
    with pytest.raises(PermissionError):
        cli(*command)
    assert holding(b"expired") == []
    monkeypatch.setenv("SERVICE_TOKEN", "hunter2")
    cli(*command, "profile.enabled=true")
    cli("resume", "run", "train.epochs=4")
    assert (summary("run")["epochs"], holding(b"hunter2")) == (4, [])


def test_a_run_that_ended_inside_an_epoch_keeps_its_metrics_when_run_again(cli):
    cli(*SHORT, "train.steps=8")
    before = summary("run")
    cli(*SHORT, "train.steps=8")
    assert (summary("run")["steps"], summary("run")["metrics"]) == (8, before["metrics"])


def test_extending_a_run_that_ended_between_two_updates():
    def train(steps):
        model = line(keras.optimizers.SGD(0.1))
        overrides = [*GRAPH, "train.accumulation_steps=2", f"train.steps={steps}", "run_dir=run"]
        fit(model, column(*[1] * 6), column(*[1] * 6), batch_size=1, overrides=overrides)
        return int(model.optimizer.iterations)

    # Updates after batches 2 and 3, and then after 4 and 6.
    assert (train(3), train(6)) == (2, 4)


def test_a_signal_during_validation_does_not_wait_for_its_end():
    class Interrupting(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs):
            validated.append(batch)
            if len(validated) == 2:
                os.kill(os.getpid(), signal.SIGTERM)

    def train(run):
        model = seeded(lambda: classifier(optimizer=keras.optimizers.SGD(0.1, use_ema=True)))
        callbacks = [keras.callbacks.SwapEMAWeights(), Interrupting()]
        arguments = {"validation_data": classes(), "batch_size": 4, "epochs": 2, "callbacks": callbacks}
        return fit(model, *classes(), **arguments, overrides=[*GRAPH, f"run_dir={run}"])

    validated = []
    with pytest.raises(trainer.Interrupted):
        train("run")
    assert validated == [0, 1]
    assert train("run") == train("whole")
