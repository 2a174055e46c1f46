import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import keras
import pytest
from support import *

from trainer.config.loading import CONF

WITHOUT_TENSORFLOW = ("-c", "import sys; sys.modules['tensorflow'] = None; from trainer.cli.main import main; main()")


def test_the_default_run_is_quiet_and_learns_digits(process):
    result = process()
    [run] = Path("runs").iterdir()
    assert result.err == ""
    assert f"tensorboard --logdir {run}" in result.out
    assert "\x1b" not in result.out
    assert "epoch 20/20" in (run / "train.log").read_text()
    record = summary(run)
    assert (record["format"], record["status"], record["steps"], record["devices"]) == (1, "finished", 460, ["CPU:0"])
    assert record["metrics"]["val_accuracy"] >= 0.96
    assert 0 < record["step_ms"]["median"] <= record["step_ms"]["p95"]
    logged = scalars(run)
    assert logged["validation/accuracy"][-1] == (460, pytest.approx(record["metrics"]["val_accuracy"]))
    assert logged.keys() >= {
        "train/loss",
        "train/learning_rate",
        "time/step_ms",
        "time/compile_seconds",
        "throughput/gflops",
    }


@pytest.mark.parametrize("name", sorted(file.stem for file in (CONF / "experiment").glob("*.yaml")))
def test_every_experiment_runs(cli, name):
    data = idx_folder() if name == "fashion_mnist" else ["data=custom", "data._target_=user_project.arrays"]
    cli(f"+experiment={name}", *data, "train.epochs=1", "run_dir=run")
    assert summary("run")["status"] == "finished"
    assert summary("run")["effective"]["jit_compile"] == ("xla" in name or "gpu" in name)


def test_xla_gpu_without_a_gpu_says_and_records_what_ran(cli):
    result = cli("+experiment=xla_gpu", "train.steps=3", "run_dir=run")
    assert "no GPU, so this is XLA step on the CPU, in float32" in result.out
    record = summary("run")
    assert (record["requested"]["device"], record["requested"]["precision"]) == ("gpu", "mixed_on_gpu")
    assert (record["effective"]["device_type"], record["effective"]["precision"]) == ("CPU", "float32")


@pytest.mark.parametrize("model", ["mlp", "convnet", "resnet", "transformer", "lstm"])
def test_built_in_models_size_themselves_and_save_as_plain_keras(cli, model):
    small = {"resnet": ["model.blocks=1"], "transformer": ["model.depth=1"]}.get(model, [])
    cli(f"model={model}", *small, "train.steps=2", "train.batch_size=360", "run_dir=run")
    with zipfile.ZipFile("run/model.keras") as archive:
        assert b"trainer" not in archive.read("config.json")
    assert keras.saving.load_model("run/model.keras").output_shape == (None, 10)


def test_optimizer_schedule_loss_and_metrics_by_name_or_target(cli):
    picks = [
        "optimizer=sgd",
        "optimizer.learning_rate=1e-2",
        "schedule=linear",
        "train.steps=4",
        "checkpoint.every_steps=1",
    ]
    cli(*picks, "loss=sparse_categorical_crossentropy", "metrics=[sparse_top_k_categorical_accuracy]", "run_dir=a")
    assert scalars("a")["train/learning_rate"][-1] == (4, pytest.approx(0.0025))
    assert "val_sparse_top_k_categorical_accuracy" in summary("a")["metrics"]
    assert keras.saving.load_model("a/model.keras").loss.get_config()["from_logits"]

    schedule = [
        "schedule._target_=keras.optimizers.schedules.InverseTimeDecay",
        "+schedule.decay_steps=1",
        "+schedule.decay_rate=1",
    ]
    cli("optimizer._target_=keras.optimizers.Nadam", *schedule, "train.steps=4", "run_dir=b")
    assert scalars("b")["train/learning_rate"][-1] == (4, pytest.approx(0.001 / 4))
    assert isinstance(keras.saving.load_model("b/model.keras").optimizer, keras.optimizers.Nadam)


def test_the_command_line_and_fit_share_one_engine(cli):
    import user_project

    cli(*custom("busy", "stream"), *GRAPH, "train.epochs=2", "seed=3", "run_dir=run")
    keras.utils.set_random_seed(3)
    data = user_project.stream(64)
    for _ in range(2):  # the command line looks at the data twice, to size the model
        next(iter(data))
    model = user_project.busy((6,), 3)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert fit(model, data, epochs=2)["loss"][-1] == pytest.approx(summary("run")["metrics"]["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.epoch=3"], "Did you mean train.epochs?"),
        (["+train.epoch=3"], "Did you mean train.epochs?"),
        (["compile.grappler.folding=false"], "compile.grappler.constant_folding"),
        (["model=convnt"], "Did you mean convnet?"),
        (["experiment=graph"], "+experiment"),
        (["train.batch_size=big"], "train.batch_size"),
        (["train.batch_size=0"], "above 0"),
        (["optimizer.learning_rate=fast"], "must be a number"),
        (["model.widths=[8,-1]"], "whole numbers"),
        (["compile.precision=float8"], "not known"),
        (["compile.rewrites=[fused_bn]"], "not known"),
        (["compile.run_eagerly=true", "compile.jit_compile=true"], "exclude each other"),
        (["distribute.virtual_devices=2"], "distribute=mirrored"),
        (["data=csv"], "data.path is not set"),
        (["compile=xla,graph"], "--multirun"),
        (["trian"], "not a command"),
        (["train.epochs=[1"], "train.epochs"),
        (["resume", "nowhere"], "not a run"),
    ],
)
def test_config_errors_are_one_line(cli, arguments, message):
    result = cli(*arguments, status=2)
    assert message in result.err
    assert result.err.count("\n") == 1
    assert not Path("runs").exists()


def test_help_config_errors_and_compare_do_without_tensorflow(process):
    help = process("--help", program=WITHOUT_TENSORFLOW).out
    assert "trainer resume RUN" in help
    assert "schedule: constant, cosine" in help
    assert "defaults_for" not in help
    assert "jit_compile: true" in process("compile=xla", "--cfg", "job", program=WITHOUT_TENSORFLOW).out
    assert "Did you mean" in process("seeed=1", program=WITHOUT_TENSORFLOW, status=2).err
    assert "finished" in process("compare", REPOSITORY / "tests/format_1", program=WITHOUT_TENSORFLOW).out


def test_hydra_s_own_help_tells_of_shell_completion(process):
    assert "install=bash" in process("--hydra-help").out


def test_a_target_s_annotations_may_name_what_only_a_type_checker_imports(cli):
    cli("model=custom", "model._target_=user_project.annotated", "train.steps=2", "run_dir=run")
    assert summary("run")["steps"] == 2


def test_the_signature_of_fit_can_be_read_without_tensorflow(process):
    program = ("-c", "import inspect, trainer; print(inspect.signature(trainer.fit))")
    assert "validation_split" in process(program=program).out


def test_a_users_own_experiment_file_as_windows_saves_it(cli):
    Path("conf/experiment").mkdir(parents=True)
    text = "\ufeff# caf\u00e9\r\n---\r\n# @package _global_\r\n"
    text += "defaults:\r\n  - override /optimizer: sgd\r\ntrain:\r\n  steps: 2\r\n"
    Path("conf/experiment/mine.yaml").write_bytes(text.encode())
    cli("+experiment=mine", "--config-dir", "conf", "run_dir=run")
    assert summary("run")["steps"] == 2
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\ntrain:\n\tsteps: 2\n")
    assert "not valid YAML" in cli("+experiment=mine", "--config-dir", "conf", status=2).err


def test_an_error_in_the_users_code_keeps_its_traceback(cli):
    with pytest.raises(ZeroDivisionError):
        cli(*custom("broken"), "run_dir=run")
    assert (summary("run")["status"], summary("run")["error"]) == (
        "failed",
        "ZeroDivisionError: the user's own mistake",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (custom("absent"), "user_project.absent does not exist"),
        (["model=custom", "model._target_=nowhere.f"], "no module nowhere"),
        (custom("fixed"), "shaped (64,), and the data's are (6,)"),
        ([*custom("fixed"), "+model.width=6", "+model.outputs=2"], "label 2 is out of range"),
        (["+model.depth=2"], "unexpected keyword argument 'depth'"),
        (["loss=crossentropie"], "not in keras.losses"),
        (["train.freeze=[nothing*]"], "no layer matches"),
        (["model=application", "model.name=ResNet5"], "Did you mean ResNet50?"),
        (["model=saved", "model.path=absent.keras"], "does not exist"),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_training(cli, arguments, message):
    assert message in cli(*arguments, status=2).err
    assert list(Path("runs").iterdir()) == []


def test_fine_tuning_a_run_with_frozen_layers(cli):
    cli("train.steps=3", "run_dir=first")
    cli("train.steps=3", "train.initial_weights=first", "train.freeze=[dense*]", "seed=1", "run_dir=second")
    cli("model=saved", "model.path=first", "train.steps=3", "train.freeze=[head]", "run_dir=third")
    first, second, third = (
        keras.saving.load_model(f"{run}/model.keras").get_weights() for run in ("first", "second", "third")
    )
    assert [np.array_equal(*pair) for pair in zip(first, second, strict=True)] == [True] * 4 + [False] * 2
    assert [np.array_equal(*pair) for pair in zip(first, third, strict=True)] == [False] * 4 + [True] * 2


def test_early_stopping_keeps_the_best_weights(cli):
    cli("optimizer.learning_rate=0.03", "train.patience=1", "train.keep_best=true", "train.epochs=40", "run_dir=run")
    losses = [value for _, value in scalars("run")["validation/loss"]]
    assert len(losses) < 40
    assert json.loads(cli("evaluate", "run").out)["loss"] == pytest.approx(min(losses), rel=1e-4)
    assert summary("run")["metrics"]["val_loss"] == pytest.approx(min(losses), rel=1e-4)


def test_a_keras_application(cli):
    np.savez("few.npz", x=np.random.default_rng(0).integers(256, size=(4, 8, 8), dtype="uint8"), y=[0, 1, 0, 1])
    data = ["data=npz", "data.path=few.npz", "data.validation_fraction=0"]
    cli(
        "model=application",
        "model.name=mobilenet",
        *data,
        *EAGER,
        "train.steps=1",
        "checkpoint.enabled=false",
        "run_dir=run",
    )
    assert keras.saving.load_model("run/model.keras").output_shape == (None, 2)


def test_a_sweep_goes_on_past_a_failed_job_and_ends_with_the_comparison(process):
    result = process("-m", "train.batch_size=0,64", "train.steps=5", "run_dir=sweep", status=1)
    assert [summary(run)["status"] for run in sorted(Path("sweep").glob("*/"))] == ["failed", "finished"]
    assert "speed-up" in result.out


def test_the_example_project(cli, monkeypatch):
    shutil.copytree(REPOSITORY / "experiments/own_project", "project")
    monkeypatch.chdir("project")
    cli("--config-dir", "conf", "+experiment=spirals", "run_dir=run")
    assert summary("run")["metrics"]["val_accuracy"] > 0.9


def test_the_wheel_trains_from_another_folder(process, monkeypatch):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", ".", REPOSITORY]
    subprocess.run(build, check=True, capture_output=True)
    shutil.unpack_archive(next(Path().glob("*.whl")), "installed", "zip")
    monkeypatch.setenv("PYTHONPATH", str(Path("installed").resolve()))
    code = "import trainer; assert 'installed' in trainer.__file__; from trainer.cli.main import main; main()"
    process("+experiment=graph", "train.steps=2", "run_dir=run", program=("-c", code))
    assert summary("run")["status"] == "finished"


def test_evaluating_under_a_pin_that_cannot_run_names_the_remedy(cli):
    cli("train.steps=1", "run_dir=run")
    assert "xla_reach=step" in cli("evaluate", "run", *reach("block"), *replicas(2), status=2).err
