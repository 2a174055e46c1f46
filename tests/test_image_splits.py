"""Image folders that come split into train/ and val/."""

import csv
import shutil

import tiny_presets
from support import *

from trainer.data.images import image_folder

RUN = ["data=images", "data.path=images", "data.size=8", "model.widths=8", *GRAPH]


def write(*folders, count=2):
    for folder in folders:
        Path("images", folder).mkdir(parents=True)
        for number in range(count):
            pixels = np.full((8, 8, 3), 250 if folder.endswith("light") else 5 + number)
            keras.utils.save_img(f"images/{folder}/{number}.png", pixels, scale=False)


def both(split):
    return [f"{split}/dark", f"{split}/light"]


def read(**options):
    examples = image_folder("images", 8, 3, False, 0.25, 0, **options)
    parts = [part.batched(64, False).open_pass(0) for part in (examples.train, examples.validation)]
    return examples.description.class_names, *(next(iter(part))[1].numpy().tolist() for part in parts)


@pytest.mark.parametrize(
    "folders",
    [
        [*both("train"), "val/light"],
        [*both("Train"), "VALIDATION/light"],
        [*both("training"), "test/light"],
        [*both("train"), "valid/light", "test/dark", "test/other"],
        [*both("train"), "val/light", "test", "unlabelled"],
    ],
)
def test_splits_are_no_classes(folders):
    write(*folders)
    assert read() == (["dark", "light"], [0, 0, 1, 1], [1, 1])


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        (both("train"), ["dark", "light"]),
        ([*both("train"), "test"], ["dark", "light"]),
        (["train", "car"], ["car", "train"]),
        (["train/steam", "car"], ["car", "train"]),
        (["train/steam", "car/red"], ["car", "train"]),
        (["valid", "invalid"], ["invalid", "valid"]),
    ],
)
def test_without_a_labelled_split_a_share_is_held_out(folders, names):
    write(*folders)
    found, train, validation = read()
    assert (found, len(train), len(validation)) == (names, 3, 1)


def test_classes_may_be_links():
    write(*both("all"))
    Path("images/all").rename("all")
    for link in (Path("images", folder) for folder in (*both("train"), "val/light")):
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(Path("all", link.name).resolve())
    assert read() == (["dark", "light"], [0, 0, 1, 1], [1, 1])


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ([*both("train"), "val/grey"], "train has no images of the class grey"),
        (["train", "val"], "+data.splits=false"),
        ([*both("train"), "val"], "val is named like a split"),
        ([*both("val"), *both("test")], "no train/"),
        (["train/dark", "val/dark"], "two or more folders"),
    ],
)
def test_splits_that_cannot_be_used_are_refused(cli, folders, message):
    write(*folders)
    assert message in cli(*RUN, status=2).err


def test_evaluate_and_predict_on_splits(cli):
    write(*both("train"), "val/light", "test/dark")
    cli(*RUN, "optimizer.learning_rate=0.01", "run_dir=run")
    loss = pytest.approx(summary("run")["metrics"]["val_loss"], abs=1e-6)
    assert json.loads(cli("evaluate", "run").out) == {"loss": loss, "accuracy": 1}
    assert json.loads(cli("evaluate", "run", "data.path=images").out)["loss"] == loss
    assert json.loads(cli("evaluate", "run", "data.path=images/test").out)["accuracy"] == 1
    rows = list(csv.DictReader(cli("predict", "run", "images").out.splitlines()))
    assert [row["prediction"] for row in rows] == [Path(row["file"]).parent.name for row in rows]
    assert len(rows) == 8


def test_a_preset_learns_the_classes_within_splits(cli):
    write(*both("train"), *both("val"))
    tiny_presets.image_classifier(Path("preset"))
    cli("model=preset", "model.name=preset", *RUN[:2], *GRAPH, "train.epochs=1", "run_dir=run")
    assert json.loads(Path("run/data.json").read_text())["class_names"] == ["dark", "light"]
    assert json.loads(cli("evaluate", "run").out)["loss"] == pytest.approx(summary("run")["metrics"]["val_loss"], 1e-4)


def test_an_earlier_run_that_learnt_the_splits_still_opens(cli):
    write(*both("train"), *both("val"))
    cli(*RUN, "+data.splits=false", "train.epochs=1", "run_dir=run")
    config, data = Path("run/config.yaml"), Path("run/data.json")
    config.write_text(config.read_text().replace("  splits: false\n", ""))
    data.write_text(json.dumps(json.loads(data.read_text()) | {"encoding": {}}))
    shutil.copytree("run", "copy")
    assert json.loads(cli("evaluate", "run").out)["loss"] == pytest.approx(summary("run")["metrics"]["val_loss"], 1e-4)
    cli("resume", "copy", "train.epochs=2")
    assert summary("copy")["epochs"] == 2
