"""Sweeps under Hydra's real plugins, what their comparison says, and a real notebook kernel."""

import inspect
import subprocess
import sys
import time

import yaml
from jupyter_client.manager import start_new_kernel
from support import *

from trainer.cli import objective, processes

SHORT = ["train.epochs=1", "train.batch_size=256", *GRAPH]
OPTUNA = ["-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1", "run_dir=sweep"]


@pytest.fixture
def jobs_in_this_process(monkeypatch):
    """Spares each trial the loading of TensorFlow."""
    monkeypatch.setattr(processes, "run_in_child", lambda function, *arguments: function(*arguments))


def test_joblib_runs_jobs_side_by_side_and_reports_their_failures(process):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("\ufeff# @package _global_\ntrain:\n  steps: 2\n", "utf-8")
    sweep = ["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "--config-dir", "conf", "+experiment=mine"]
    result = process(*sweep, *GRAPH, "seed=0,1,-1", "run_dir=sweep", status=1)
    runs = [summary(run) for run in sorted(Path("sweep").glob("*/"))]
    assert [(run["status"], run["steps"]) for run in runs] == [("finished", 2), ("finished", 2), ("failed", 0)]
    assert Path("sweep/failed_jobs.txt").read_text() == "2-seed=-1\n"
    assert "speed-up" in result.out
    assert "not comparable" not in result.out
    assert result.err == ""


def test_a_signal_has_joblib_s_jobs_save_and_end():
    sweep = ["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "train.epochs=5000", *GRAPH]
    launcher = subprocess.Popen([sys.executable, "-m", "trainer", *sweep, "run_dir=sweep"], stdout=subprocess.DEVNULL)
    try:
        while launcher.poll() is None and not any(Path("sweep").glob("*/train.log")):
            time.sleep(0.2)
        launcher.terminate()
        assert launcher.wait(60) == 143
    finally:
        launcher.kill()
    [run] = Path("sweep").glob("*/")
    assert summary(run)["status"] == "interrupted"
    assert any(run.glob("checkpoints/step-*"))


@pytest.mark.parametrize(
    ("settings", "monitor", "best"),
    [
        (["train.monitor=val_accuracy"], "val_accuracy", max),
        (["train.monitor=val_accuracy", "hydra.sweeper.direction=minimize"], "val_accuracy", min),
    ],
)
def test_optuna_goes_on_past_a_failure_and_names_the_best(cli, jobs_in_this_process, settings, monitor, best):
    result = cli(*OPTUNA, *SHORT, *settings, "optimizer.learning_rate=-1,1e-6,0.01", status=1)
    runs = [summary(run) for run in Path("sweep").glob("*/")]
    assert sorted(run["status"] for run in runs) == ["failed", "finished", "finished"]
    found = yaml.safe_load(Path("sweep", objective.RESULTS).read_text())
    assert found["best_value"] == best(run["metrics"][monitor] for run in runs if run["metrics"])
    assert f"best     {monitor} {found['best_value']:.4g} with optimizer.learning_rate=" in result.out


def test_optuna_without_any_value_says_so(cli, jobs_in_this_process):
    result = cli(*OPTUNA, *SHORT, "train.monitor=val_mae", "seed=0,-1", status=1)
    assert "train.monitor=val_mae is not logged. Choose from:" in result.out
    assert "no trial gave a value" in result.out


def test_a_metric_of_no_known_direction_needs_one(cli):
    assert "add hydra.sweeper.direction=" in cli(*OPTUNA, "train.monitor=val_mine", "seed=0,1", status=2).err


def test_directions_are_those_of_keras():
    way = {"up": "maximize", "down": "minimize"}
    for kind in dict(inspect.getmembers(keras.metrics, inspect.isclass)).values():
        required = [one for one in inspect.signature(kind).parameters.values() if one.default is one.empty]
        if not [one for one in required if one.kind is not one.VAR_KEYWORD] and kind is not keras.Metric:
            metric = kind()
            if expected := way.get(getattr(metric, "_direction", None)):
                assert objective.direction(f"val_{metric.name}") == expected, metric.name
    assert objective.direction("val_loss") == objective.direction("val_mae") == "minimize"
    assert objective.direction("val_roc", [{"_target_": "keras.metrics.AUC", "name": "roc"}]) == "maximize"


def test_compare_tells_seeds_and_batch_sizes_from_other_data_and_models(cli):
    def note(name, *overrides):
        cli("data=npz", "data.path=rows.npz", "train.steps=8", *GRAPH, *overrides, f"run_dir={name}")
        return "".join(json.loads(cli("compare", "first", name, "--json").out)["notes"]).rpartition("differ in ")[2]

    x, y = classes(100)
    np.savez("rows.npz", x=x, y=y)
    assert note("first") == note("seed", "seed=1") == ""
    assert note("batch", "train.batch_size=8") == "batch size."
    assert note("model", "seed=1", "model.widths=[4]") == "model."
    np.savez("rows.npz", x=x + 1, y=y)
    assert note("edited") == "data."


def test_a_notebook_shows_each_line_once_and_the_log_has_them():
    code = """
import keras, numpy as np, trainer
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
for verbose in (1, 0):
    overrides = ["compile=graph", f"run_dir=run{verbose}"]
    trainer.fit(model, np.ones((8, 2)), np.ones(8), epochs=2, verbose=verbose, overrides=overrides)
"""
    manager, client = start_new_kernel()
    messages = []
    try:
        reply = client.execute_interactive(code, output_hook=lambda one: messages.append(one["content"]), timeout=150)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    shown = "".join(one.get("text") or one.get("data", {}).get("text/plain", "") for one in messages)
    assert (shown.count("sequential"), shown.count("finished"), shown.count("ipywidgets")) == (1, 1, 0)
    for run in ("run0", "run1"):
        assert Path(run, "train.log").read_text().count("epoch 2/2") == 1
