"""Values of the wrong kind, and runs with damaged files."""

import shutil

import yaml
from support import *

from trainer.config.loading import CONF

STORED = REPOSITORY / "tests/format_1"
REQUIRED = {"path": "file", "target": "y", "name": "name"}
NOT_SET = {"defaults", "_target_"}


def built_in_keys():
    for group in ("model", "data", "optimizer", "schedule"):
        for file in sorted((CONF / group).glob("*.yaml")):
            node = yaml.safe_load(file.read_text())
            picks = [] if file.stem == "base" else [f"{group}={file.stem}"]
            picks += ["data=images", "data.path=x"] if file.stem == "preset" else []
            picks += [f"{group}.{key}={REQUIRED[key]}" for key in REQUIRED if node.get(key) == "???"]
            yield from (pytest.param(picks, f"{group}.{key}", id=f"{file.stem}.{key}") for key in node.keys() - NOT_SET)


@pytest.mark.parametrize(("picks", "key"), sorted(built_in_keys(), key=lambda case: case.id))
def test_every_built_in_key_is_checked(picks, key):
    with pytest.raises(trainer.BadInput, match=key):
        compose([*picks, f"{key}=[[1]]"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("seed=99999999999", "up to 4294967295"),
        ("train.epochs=4000000000000000000", "up to 1000000000000"),
        ("model.widths=wide", "such as [64,32]"),
        ("model.widths=99999999999999999999", "up to"),
        ("model.widths={a:1}", "Write a list as [a,b]"),
        ("model=resnet model.filters=[]", "such as [64,32]"),
        ("model=transformer model.depth=1000000", "up to 10000"),
        ("model=lstm model.units=null", "model.units=null must be a whole number"),
        ("model._target_=7", "must name a function or class"),
        ("data._target_=abc", "abc cannot be called"),
        ("data=images data.path=x data.size=[8,8,8]", "one or two whole numbers"),
        ("optimizer.learning_rate=1e400", "float32 can hold"),
        ("optimizer.learning_rate=null", "such as 0.001"),
        ("optimizer=sgd optimizer.momentum=high", "from 0 to 1"),
        ("schedule=cosine schedule.final_fraction=null", "must be a number"),
        ("loss=7", "such as loss=mse"),
        ("metrics=[7]", "such as metrics=[accuracy]"),
        ("imports=mine", "imports=[a]"),
        ("imports=[my/layers.py]", "not a Python name"),
        ("~model", "needs a model"),
    ],
)
def test_a_value_of_the_wrong_kind_gets_one_line(cli, overrides, message):
    [line] = cli(*overrides.split(), status=2).err.splitlines()
    assert message in line


def test_plain_meanings_work(cli):
    huge = ["seed=4294967295", "optimizer.clipnorm=99999999999999999999"]
    cli("model.widths=7", *huge, *GRAPH, "train.steps=1", "run_dir=run")
    assert keras.saving.load_model("run/model.keras").get_layer("head").kernel.shape == (7, 10)
    data = compose(["data=csv", "data.path=x", "data.target=y", "data.ignore=id", "data.categorical=null"]).data
    assert (data["ignore"], data["categorical"]) == (["id"], [])


DAMAGE = {
    "cut": lambda contents: contents[: len(contents) // 2],
    "emptied": lambda _: b"",
    "overwritten": lambda contents: contents[: len(contents) // 2] + b"\xff" * 8 + contents[len(contents) // 2 + 8 :],
    "another": lambda _: b'{"format": 1, "status": "finished", "metrics": 7}',
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["model.keras", "config.yaml", "data.json", "summary.json"])
def test_a_damaged_file_is_named(cli, name, damage):
    shutil.copytree(STORED, "run")
    file = Path("run", name)
    file.write_bytes(contents := DAMAGE[damage](file.read_bytes()))
    commands = [["evaluate", "run"], ["predict", "run", "x.npy"], ["export", "run"]]
    for command in commands + [["resume", "run"]] * (name in ("config.yaml", "summary.json")):
        [line] = cli(*command, status=2).err.splitlines()
        assert f"{file} is" in line
        assert "Restore it" in line
    assert "format_1" in cli("compare", STORED, "run").out
    assert file.read_bytes() == contents


def test_resuming_writes_a_damaged_model_again(cli):
    cli("train.steps=2", *GRAPH, "run_dir=run")
    before = saved_weights("run")
    Path("run/model.keras").write_bytes(b"garbage")
    assert "trainer resume run" in cli("evaluate", "run", status=2).err
    cli("resume", "run")
    np.testing.assert_array_equal(saved_weights("run"), before)
    Path("run/data.json").unlink()
    assert "data.json is missing" in cli("export", "run", status=2).err


def test_a_loss_or_metric_for_an_output_that_the_model_lacks_is_refused(cli):
    picks = ["model=custom", "model._target_=user_project.two_heads", "train.epochs=1"]
    picks += ["data=custom", "data._target_=user_project.two_targets"]
    assert "no output prize. Did you mean price?" in cli(*picks, "loss={prize:mse,weight:mse}", status=2).err
    picks.append("loss={price:mse,weight:mae}")
    assert "metrics: the model has no output size" in cli(*picks, "metrics={size:mae}", status=2).err
    assert "weight_loss" in cli(*picks).out


def test_a_config_file_that_is_not_utf_8_is_named(cli):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\nseed: 1\n", encoding="utf-16")
    [line] = cli("--config-dir=conf", "+experiment=mine", status=2).err.splitlines()
    assert "experiment/mine is not UTF-8" in line
