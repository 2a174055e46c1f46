"""Each source, from files as people save them, through to predictions and an exported model."""

import csv
import gzip
import io
import json
import shutil
import unicodedata
from pathlib import Path

import duckdb
import keras
import numpy as np
import pytest
import tensorflow as tf
from support import *

from trainer.config.loading import compose
from trainer.data import arrays, loading
from trainer.data.batches import gatherer
from trainer.data.text import read_inputs as read_prompts

ROWS = [
    ["size", "count", "city", "kind"],
    ["1.5", "1200", "Zürich", "=big"],
    ["2.25", "3", "Oslo", "small"],
    ["", "4", "Oslo", "small"],
    ["-4", "5", "", "=big"],
    ["0.125", "6", "Le Havre", "small"],
]
CLEAN = "".join(",".join(row) + "\n" for row in ROWS)
SEMICOLONS = CLEAN.replace(",", ";")
TABLE = ["data=csv", "data.path=table.csv", "data.target=kind"]
WITHOUT_US = "import sys; sys.modules['trainer'] = sys.modules['user_project'] = None; import json, tensorflow as tf\n"


def load(*overrides):
    return loading.load(compose(overrides))


def table(text, *overrides, encoding="utf-8"):
    Path("table.csv").write_bytes(text.encode(encoding))
    return load(*TABLE, "data.validation_fraction=0", *overrides)


def test_a_table_is_encoded_as_worked_out_by_hand():
    examples = table(CLEAN)
    sizes, counts = np.array([1.5, 2.25, -4, 0.125]), np.array([1200, 3, 4, 5, 6])
    x, y = examples.train
    np.testing.assert_allclose(x[:, 0], np.insert((sizes - sizes.mean()) / sizes.std(), 2, 0), rtol=1e-6)
    assert x[:, 1].tolist() == [0, 0, 1, 0, 0]
    np.testing.assert_allclose(x[:, 2], (counts - counts.mean()) / counts.std(), rtol=1e-6)
    assert x[:, 3:].argmax(1).tolist() == [2, 1, 1, 3, 0]
    assert (y.tolist(), examples.description.class_names) == ([0, 1, 1, 0, 1], ["=big", "small"])


VARIANTS = {
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "grouped thousands": SEMICOLONS.replace(".", ",").replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("1200", '"1,200"'),
    "exponents": CLEAN.replace("1.5", "1.500e0").replace("2.25", "2.250e0").replace("0.125", "1.250e-1"),
    "a label with a full stop": CLEAN.replace("small", "small.", 1),
    "a full-width label": CLEAN.replace("small", "\uff53mall", 1),
    "tabs": CLEAN.replace(",", "\t"),
    "mark and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Sales in 2026\n\n" + CLEAN,
    "padded title": "Sales;;;\n" + SEMICOLONS,
    "title with a comma": "Sales, in 2026\n" + CLEAN,
    "sep hint": "sep=;\n" + SEMICOLONS,
    "letter case": CLEAN.replace("kind", "KIND").replace("Oslo", "OSLO", 1),
    "spaces": CLEAN.replace(",", " , "),
    "accents apart": unicodedata.normalize("NFD", CLEAN),
    "missing as NA": CLEAN.replace("\n,", "\nNA,"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "index column": "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_a_table_as_people_save_it(text):
    for ours, clean in zip(table(text).train, table(CLEAN).train, strict=True):
        np.testing.assert_array_equal(ours, clean)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("", [], "is empty"),
        ("size,kind\n", [], "no rows"),
        (CLEAN, ["data.target=knid"], "no column knid. Did you mean kind?"),
        ("size;kind\n1,234;a\n2,500;b\n", [], "data.decimal"),
        (CLEAN.replace("1200", "12oo"), [], "column count holds numbers, but data row 1 has '12oo'"),
        (CLEAN.replace("2.25", "$2.25"), [], "data row 2 has '\\$2.25'"),
        (CLEAN.replace("Oslo,small", "Oslo,", 1), [], "data row 2 has no kind"),
        (CLEAN + "1,2,3,4,5,6\n" + CLEAN[21:], [], "line 7 has 6 fields"),
        (CLEAN + CLEAN, [], "repeats its header"),
        (CLEAN.replace("count", "Size"), [], "two columns named"),
        (CLEAN.replace("=big", "small"), [], "only the value small"),
    ],
)
def test_a_table_that_cannot_be_read_for_sure_is_refused(text, overrides, message):
    with pytest.raises(trainer.BadInput, match=message):
        table(text, *overrides)


def test_another_encoding_is_refused_until_it_is_named():
    with pytest.raises(trainer.BadInput, match=r"data\.encoding"):
        table(CLEAN, encoding="cp1252")
    assert table(CLEAN, "data.encoding=cp1252", encoding="cp1252").description == replace_encoding(
        table(CLEAN).description
    )


def replace_encoding(description):
    description.encoding["encoding"] = "cp1252"
    return description


def test_an_empty_column_says_only_that_it_is_missing():
    x = table(CLEAN.replace("\n", ",\n").replace("kind,", "kind,notes")).train[0]
    assert x[:, -2:].tolist() == [[0, 1]] * 5


@pytest.mark.parametrize("kind", ["FLOAT", "DOUBLE", "DECIMAL(9, 3)"])
@pytest.mark.parametrize("decimal", ["null", "comma"])
@pytest.mark.parametrize("empty_rows", [0, 1500])
def test_parquet_s_numbers_need_no_decimal_mark(kind, decimal, empty_rows):
    amount = f"if(i < {empty_rows}, NULL, 1.125 + i % 2)::{kind}"
    duckdb.sql(f"COPY (SELECT {amount} AS amount, i % 3 AS y FROM range(2000) t(i)) TO 'typed.parquet'")
    keys = ["data.path=typed.parquet", "data.target=y", "data.validation_fraction=0", f"data.decimal={decimal}"]
    assert load("data=csv", *keys).description.encoding["columns"][0]["mean"] == 1.625


def test_parquet_reads_like_csv():
    clean = table(CLEAN)
    duckdb.sql("COPY (FROM 'table.csv') TO 'table.parquet'")
    np.testing.assert_array_equal(
        load(*TABLE, "data.path=table.parquet", "data.validation_fraction=0").train[0], clean.train[0]
    )


def test_statistics_and_categories_come_from_the_training_split():
    text = "value,name,kind\n" + "".join(f"{2**row},n{row},{row + 0.5}\n" for row in range(10))
    examples = table(text, "data.validation_fraction=0.3")
    value, name = examples.description.encoding["columns"]
    rows = examples.train[1].ravel().astype(int)
    assert (examples.description.task, len(rows)) == ("regression", 7)
    assert (value["mean"], name["categories"]) == (pytest.approx(np.mean(2.0**rows)), [f"n{row}" for row in rows])
    assert examples.validation[0][:, -1].tolist() == [1, 1, 1]
    assert table(text, "data.validation_fraction=0.3").train[1].tolist() == examples.train[1].tolist()
    assert table(text, "data.validation_fraction=0.3", "seed=1").train[1].tolist() != examples.train[1].tolist()


X, Y = classes(10)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"x": X, "y": Y[:9]}, "10 rows, and y has 9"),
        ({"x": np.where(np.arange(10)[:, None] == 4, np.nan, X), "y": Y}, "NaN or infinite values, first in row 4"),
        ({"x": X, "y": Y - 1}, "label -1 is out of range"),
        ({"a": X}, "needs x and y"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": np.array([{"pickled": 1}]), "y": Y}, "pickled objects are not read"),
        ({"x_train": X, "y_train": Y, "x_test": X[:, :2], "y_test": Y}, "test examples"),
        ({"x": X, "y": np.eye(3)[Y], "x_test": X, "y_test": Y}, r"numbers shaped \(3,\), and test labels"),
        ({"x": X, "y": np.array(list("abc"))[Y], "x_test": X, "y_test": Y}, "names shaped .*, and test labels numbers"),
        ({"x": X, "y": Y, "x_val": X, "val_y": Y}, "only one of x_val and y_val"),
        ({"x": X, "X": X[:, :2], "y": Y}, "differ only in case"),
        ({"x": X[:, :0], "y": Y}, "rows are empty"),
        ({"x": X, "y": np.array([b"\xe9"] * 10)}, "not UTF-8"),
    ],
)
def test_bad_arrays_are_refused(saved, message):
    np.savez("data.npz", **saved)
    with pytest.raises(trainer.BadInput, match=message):
        load("data=npz", "data.path=data.npz")


@pytest.mark.parametrize(
    ("y", "task", "outputs"),
    [
        (Y, "classification", 3),
        (np.eye(3)[Y], "classification", 3),
        (np.array(list("abc"))[Y], "classification", 3),
        (X[:, :2], "regression", 2),
    ],
)
def test_the_task_follows_from_the_labels(cli, y, task, outputs):
    np.savez("data.npz", X_train=X, y_train=y, X_test=X[:3], y_test=y[:3])
    cli("data=npz", "data.path=data.npz", "train.steps=1", "run_dir=run")
    description = json.loads(Path("run/data.json").read_text())
    assert (description["task"], description["outputs"]) == (task, outputs)
    assert json.loads(cli("evaluate", "run").out)["loss"] == pytest.approx(
        summary("run")["metrics"]["val_loss"], rel=1e-5
    )


@pytest.mark.parametrize("split", ["val", "valid", "Validation", "dev", "eval", "test"])
def test_arrays_as_people_save_them(split):
    x, y = np.array([[1, 2], [3, 4], [5, 6]], ">i4"), np.array(["é".encode(), b"b", b"b"])
    np.savez("data.npz", x_train=x, y_train=y, **{f"x_{split}": x[:2], f"y_{split}": y[:2]})
    examples = load("data=npz", "data.path=data.npz")
    assert examples.description.class_names == ["b", "é"]
    assert [tf.constant(part).numpy().tolist() for part in examples.validation] == [[[1, 2], [3, 4]], [1, 0]]
    assert examples.train[0].dtype.isnative


def test_a_table_is_no_input_for_a_model_of_arrays():
    Path("new.csv").write_text("1,2\n")
    with pytest.raises(trainer.BadInput, match="trained on arrays"):
        arrays.read_inputs(Path("new.csv"), None)


def test_idx_files_as_downloads_leave_them():
    overrides = idx_folder()
    images, labels = Path("idx/train-images-idx3-ubyte"), Path("idx/train-labels-idx1-ubyte")
    pixels = images.read_bytes()[16:]
    Path(f"{images}.gz").write_bytes(images.read_bytes())
    images.rename("idx/train-images.idx3-ubyte")
    labels.write_bytes(gzip.compress(labels.read_bytes()))
    for name in (f"._{images.name}", f"{labels.name}:Zone.Identifier"):
        Path("idx", name).write_text("about the file")
    x, y = load(*overrides).train
    assert (x.tobytes(), y.tolist()) == (pixels, list(range(10)) * 4)
    shutil.copy(labels, f"idx/other-{labels.name}")
    with pytest.raises(trainer.BadInput, match="has both other-train-labels"):
        load(*overrides)


def test_idx_files_plain_zipped_or_cut_short():
    plain = load(*idx_folder())
    for file in list(Path("idx").iterdir()):
        Path(f"{file}.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    np.testing.assert_array_equal(load("data=idx", "data.path=idx").validation[0], plain.validation[0])
    assert plain.train[1].tolist() == list(range(10)) * 4
    Path("idx/train-images-idx3-ubyte.gz").write_bytes(b"\x1f\x8b")
    with pytest.raises(trainer.BadInput, match=r"train-images-idx3-ubyte\.gz is not a whole IDX file"):
        load("data=idx", "data.path=idx")


def test_fashion_mnist_comes_through_keras_datasets(monkeypatch):
    monkeypatch.setattr(keras.datasets.fashion_mnist, "load_data", lambda: ((X, Y), (X[:2], Y[:2])))
    assert len(load("+experiment=fashion_mnist").validation[0]) == 2


def image_folder():
    random = np.random.default_rng(0)
    for level, name in ((40, "dark"), (200, "light")):
        Path("images", name).mkdir(parents=True)
        for number in range(10):
            pixels = (level + random.integers(30, size=(10 + number, 12, 3))).astype("uint8")
            encode, suffix = (tf.io.encode_png, "png") if number % 2 else (tf.io.encode_jpeg, "JPG")
            Path("images", name, f"{number}.{suffix}").write_bytes(encode(pixels).numpy())
        for stray in ("Thumbs.db", "._0.png", "notes.txt"):
            Path("images", name, stray).write_text("stray")
    return ["data=images", "data.path=images", "data.size=[8,8]"]


def test_images_are_augmented_by_seed_and_pass_and_a_corrupt_one_is_named():
    overrides = image_folder()
    open_pass = load(*overrides, "data.augment=true").train.batched(16, shuffle=False).open_pass
    first, again, second = (next(iter(open_pass(number)))[0].numpy() for number in (0, 0, 1))
    assert first.shape == (16, 8, 8, 3)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, second)
    Path("images/dark/3.png").write_bytes(Path("images/dark/3.png").read_bytes()[:60])
    with pytest.raises(trainer.BadInput, match=r"dark/3\.png cannot be read"):
        load(*overrides)


def test_images_kept_in_memory_are_those_read_from_disk(monkeypatch):
    def batches(examples):
        return [
            list(part.batched(8, True).open_pass(1).as_numpy_iterator())
            for part in (examples.train, examples.validation)
        ]

    overrides = [*image_folder(), "data.augment=true"]
    kept = load(*overrides)
    monkeypatch.setattr("trainer.data.images.KEPT_BYTES", 0)
    read = batches(load(*overrides))
    shutil.rmtree("images")
    np.testing.assert_equal(batches(kept), read)


def test_text_gives_next_character_pairs_however_it_is_saved():
    def read(text):
        Path("text.txt").write_bytes(text.encode())
        return load("data=text", "data.path=text.txt", "data.length=4", "data.validation_fraction=0.3")

    clean = read("ab\né" * 2 + "azab\n")
    assert clean.description.class_names[1:] == ["\n", "a", "b", "é"]
    assert [part.tolist() for part in clean.train] == [[[2, 3, 1, 4]] * 2, [[3, 1, 4, 2]] * 2]
    assert clean.validation[0].tolist() == [[2, 0, 2, 3]]
    assert read("\ufeff" + "ab\r\ne\u0301" * 2 + "azab\r\n").description == clean.description
    for end in ("", "\n\n  \n\n\n", "\r\n\r\n\r\n\r\n\x1a"):
        assert [part.tolist() for part in read("ab\né" * 2 + "azab" + end).validation] == [
            [[2, 0, 2, 3]],
            [[0, 2, 3, 1]],
        ]


def test_prompts_are_read_however_they_are_saved():
    Path("text.txt").write_text("ab é" * 9, encoding="utf-8")
    description, file = load("data=text", "data.path=text.txt", "data.length=3").description, Path("prompts.txt")
    file.write_bytes("\ufeffab \r\n\r\n \t\r\ne\u0301\r\n\x1a".encode())
    x, columns = read_prompts(file, description)
    assert (x.tolist(), columns["text"]) == ([[2, 3, 1], [4, 0, 0]], ["ab ", "é"])
    file.write_bytes("ab".encode("utf-16-le"))
    with pytest.raises(trainer.BadInput, match=r"line 1 has a NUL.*data\.encoding"):
        read_prompts(file, description)
    description.encoding["encoding"] = "utf-16-le"
    assert read_prompts(file, description)[1]["text"] == ["ab"]


@pytest.mark.parametrize(
    "model",
    [["model=lstm", "model.units=8"], ["model=transformer", "model.depth=1", "model.width=8"]],
    ids=["lstm", "transformer"],
)
def test_sequences_are_bucketed_and_padding_changes_nothing(cli, model):
    import user_project

    overrides = ["data=custom", "data._target_=user_project.sentences"]
    batches = list(load(*overrides).train.batched(16, shuffle=True).open_pass(0))
    assert {x.shape[1] for x, _ in batches} == {10, 20, 39}
    assert sum(len(x) for x, _ in batches) == 240
    cli(*overrides, *model, "train.epochs=1", "run_dir=run")
    trained, row = keras.saving.load_model("run/model.keras"), user_project.sentences()[0][0]
    np.testing.assert_allclose(trained(np.array([row])), trained(np.array([row + [0] * 5])), atol=1e-5)


def predictions(cli, *arguments):
    return list(csv.DictReader(io.StringIO(cli("predict", *arguments).out)))


def test_predict_evaluate_and_export_from_raw_files(cli, process):
    table(CLEAN)
    cli(
        *TABLE,
        "data.validation_fraction=0",
        "model=custom",
        "model._target_=user_project.own_layer",
        "train.epochs=300",
        "optimizer.learning_rate=0.01",
        "run_dir=table",
    )
    Path("new.csv").write_text("City;COUNT;size\nzürich;1200;1,5\nOslo;3;2,25\nNowhere;4;\n")
    rows = predictions(cli, "table", "new.csv")
    assert [row["prediction"] for row in rows[:2]] == ["'=big", "small"]
    Path("one class.csv").write_text("kind,city,size,count\nsmall,Oslo,2.25,3\n")
    assert json.loads(cli("evaluate", "table", "data.path=one class.csv").out) == {
        "accuracy": 1,
        "loss": pytest.approx(-np.log(float(rows[1]["probability"])), abs=1e-5),
    }
    assert "exists already" in cli("predict", "table", "new.csv", "-o", "new.csv", status=2).err

    cli(
        *image_folder(),
        "model=convnet",
        "model.filters=[4]",
        "train.epochs=30",
        "optimizer.learning_rate=0.02",
        "run_dir=pictures",
    )
    cli("predict", "pictures", "images", "--output", "out.csv")
    pictures = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [row["prediction"] for row in pictures] == [Path(row["file"]).parent.name for row in pictures]

    Path("text.txt").write_text("abcd" * 200)
    cli(
        "data=text",
        "data.path=text.txt",
        "data.length=4",
        "model=lstm",
        "model.units=8",
        "optimizer.learning_rate=0.05",
        "run_dir=text",
    )
    Path("prompts.txt").write_text("ab\nabcdabc\n")
    prompts = predictions(cli, "text", "prompts.txt")
    assert [row["prediction"] for row in prompts] == ["c", "d"]

    for run in ("table", "pictures", "text"):
        cli("export", run)
    script = (
        WITHOUT_US
        + f"""
table, pictures, text = (tf.saved_model.load(f"{{run}}/saved_model") for run in ("table", "pictures", "text"))
numbers = lambda *values: tf.constant(values, tf.float64)
row = {{"count": numbers(1200, 3, 4), "size": numbers(1.5, 2.25, float("nan"))}}
row["city"] = tf.constant(["zürich", "Oslo", "Nowhere"])
chances = [
    table.serve(row),
    tf.nn.softmax(pictures.serve(tf.stack([tf.io.read_file({pictures[0]["file"]!r})]))),
    tf.nn.softmax(text.serve(tf.constant(["abcdabc"]))[:, -1]),
]
best = [float(max(example)) for one in chances for example in one]
print(json.dumps([best, table.class_names().numpy().astype(str).tolist()]))
"""
    )
    served, names = json.loads(process(program=("-c", script)).out)
    assert served == pytest.approx([float(row["probability"]) for row in (*rows, pictures[0], prompts[1])], abs=1e-5)
    assert names == ["=big", "small"]


def test_a_keras_file_never_runs_its_code(cli):
    model = keras.Sequential(
        [keras.Input((8, 8)), keras.layers.Lambda(lambda x: (open("ran", "w").close(), x)[1]), keras.layers.Flatten()]
    )
    model.save("code.keras")
    Path("ran").unlink()
    assert "never run" in cli("model=saved", "model.path=code.keras", status=2).err
    assert not Path("ran").exists()


def test_a_pipeline_picks_rows_without_holding_a_copy_of_them():
    dense, lists = np.arange(12.0).reshape(4, 3), [[1], [], [2, 3], [4]]
    pick = tf.function(gatherer({"dense": tf.constant(dense), "ragged": tf.ragged.constant(lists), "absent": None}))
    picked = pick(tf.constant([2, 0]))
    np.testing.assert_array_equal(picked["dense"], dense[[2, 0]])
    assert (picked["ragged"].to_list(), picked["absent"]) == ([[2, 3], [1]], None)
    graph = pick.get_concrete_function(tf.TensorSpec([None], tf.int32)).graph
    assert [one.dtype for one in graph.external_captures] == [tf.resource] * 3


@pytest.mark.parametrize("source", ["npz", "text"])
def test_a_run_of_an_earlier_release_keeps_its_reading_of_a_file(cli, source):
    def write(as_then_read):
        """Today's readers give for the first file what earlier ones gave for the second."""
        x, y = classes()
        np.savez("data.npz", x=x, y=y, **{} if as_then_read else {"x_valid": x[:5], "y_valid": y[:5]})
        Path("data.text").write_text("ab\n" * 26 + "b" + ("\n" * 10 + "b\n" if as_then_read else "\n" * 12))

    lstm = ["data.length=8", "model=lstm", "model.units=4", "data.validation_fraction=0.1"] * (source == "text")
    write(as_then_read=True)
    cli(f"data={source}", f"data.path=data.{source}", *lstm, "train.epochs=1", "run_dir=run")
    stored = json.loads(Path("run/data.json").read_text())
    stored["encoding"] = {key: value for key, value in stored["encoding"].items() if key == "encoding"}
    Path("run/data.json").write_text(json.dumps(stored))
    write(as_then_read=False)
    for epochs in (2, 3):
        cli("resume", "run", f"train.epochs={epochs}")
    assert json.loads(cli("evaluate", "run").out)["loss"] == pytest.approx(summary("run")["metrics"]["val_loss"], 1e-4)


def test_no_pass_over_images_autotunes_since_its_end_could_stall(cli, monkeypatch):
    seen, iterate = [], type(tf.data.Dataset.range(1)).__iter__
    monkeypatch.setattr(
        tf.data.Dataset, "__iter__", lambda self: seen.append(self.options().autotune.enabled) or iterate(self)
    )
    cli(*image_folder(), "train.epochs=1", "run_dir=run")
    cli("predict", "run", "images")
    assert set(seen) == {False}
