"""The config's optimizer, schedule and loss reach a model that compiles itself, or are refused by name."""

from pathlib import Path

from own_compile_models import OWN_RATE
from support import *

from trainer.storage import checkpoints

SGD = ["optimizer=sgd", "optimizer.learning_rate=0.25"]


def command(model, *overrides):
    targets = [f"model._target_=own_compile_models.{model}", "data._target_=own_compile_models.halves"]
    return ["model=custom", "data=custom", *targets, "train.steps=1", *GRAPH, "run_dir=run", *overrides]


def weight():
    return checkpoints.load_newest(Path("run/checkpoints")).tensors["model/0"].item()


# The squared error's gradient starts at -1, and so does the absolute error's. Adam's first update is its rate.
@pytest.mark.parametrize(
    "model, overrides, expected",
    [
        ("Task", [], OWN_RATE),
        ("Task", ["optimizer.learning_rate=0.5"], 0.5),
        ("Task", ["optimizer.learning_rate=0.001"], 0.001),
        ("Task", [*SGD, "schedule=linear", "train.steps=2"], 0.25 + 0.125 * 0.5),
        ("Task", ["loss=mae", "train.steps=2"], 2 * OWN_RATE),
        ("Distiller", [], OWN_RATE),
        ("Distiller", SGD, 0.25),
        ("Gan", [], OWN_RATE),
        ("Uncompiled", [], OWN_RATE),
    ],
)
def test_the_keys_that_are_set_apply(cli, model, overrides, expected):
    cli(*command(model, *overrides))
    assert weight() == pytest.approx(expected, rel=1e-3)


def test_a_run_resumes_and_scores_as_it_was_asked(cli):
    cli(*command("Task", "optimizer=adam", "metrics=[mae]"))
    cli("resume", "run", "train.steps=2")
    assert weight() == pytest.approx(0.002, rel=1e-2)
    assert json.loads(cli("evaluate", "run").out)["mae"] == pytest.approx(0.498, rel=1e-4)


@pytest.mark.parametrize(
    "model, override, named",
    [
        ("Gan", "optimizer.learning_rate=0.5", "optimizer.learning_rate"),
        ("Gan", "schedule=cosine", "schedule"),
        ("Uncompiled", "optimizer=sgd", "optimizer"),
        ("Distiller", "loss=mae", "loss"),
        ("Distiller", "metrics=[mae]", "metrics"),
    ],
)
def test_those_that_cannot_are_refused(cli, model, override, named):
    assert f"{named} cannot apply to {model}" in cli(*command(model, override), status=2).err
