"""With no more than a file and a target, a table is read as meant and gives a good model, and the run says how good."""

import csv
import io
import json
import shutil
import unicodedata
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics
from sklearn.datasets import load_diabetes, load_wine
from sklearn.linear_model import LogisticRegression, Ridge
from support import *
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trainer.config.loading import compose
from trainer.data import loading
from trainer.data.table_files import TableFile
from trainer.reports.scores import overfitting

TABLE = ["data=csv", "data.path=table.csv", "data.target=y"]


def write(path="table.csv", separator=",", **columns):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([columns, *zip(*columns.values(), strict=True)])


def load(*overrides, trained_on=None):
    return loading.load(compose([*TABLE, "data.validation_fraction=0", *overrides]), trained_on)


def refused(message, *overrides):
    with pytest.raises(trainer.BadInput, match=message):
        load(*overrides)


def train(cli, *overrides):
    return cli(*TABLE, *GRAPH, "run_dir=run", *overrides).out


def predict(cli, *arguments, **columns):
    if columns:
        write("new.csv", ";", **columns)
    return list(csv.DictReader(io.StringIO(cli("predict", "run", "new.csv", *arguments).out)))


def predicted(cli, *arguments, **columns):
    return [float(row["prediction"]) for row in predict(cli, *arguments, **columns)]


def noisy(rows=3000):
    """A tenth of the rows are positive, and only the first column says a little of which."""
    random = np.random.default_rng(0)
    x = random.normal(size=(30, rows)).round(3)
    y = np.where(random.random(rows) < 0.1 + 0.07 * np.sign(x[0]), "yes", "no")
    write(**{f"x{number}": values for number, values in enumerate(x)}, y=y)


@pytest.mark.parametrize(
    ("unit", "overrides"),
    [(1, []), (1, ["optimizer=sgd"]), (1, ["loss=mae"]), (1e9, ["train.epochs=20"]), (1e-12, ["train.epochs=20"])],
)
def test_a_target_of_any_size_is_learnt_and_reported_in_its_own_units(cli, unit, overrides):
    area = np.random.default_rng(0).uniform(20, 200, 1000).round()
    write(area=area, y=(2000 * area + 50000) * unit)
    train(cli, *overrides)
    assert predicted(cli, area=[100]) == [pytest.approx(250_000 * unit, rel=0.02, abs=0)]
    x, y = load("data.validation_fraction=0.2").validation
    plain = keras.saving.load_model("run/model.keras")
    errors, ran = np.float64(plain(x) - y), summary("run")["metrics"]
    loss = abs(errors).mean() if "loss=mae" in overrides else (errors**2).mean()
    assert [ran["val_loss"], ran["val_mae"]] == pytest.approx([loss, abs(errors).mean()], rel=0.02, abs=0)
    assert plain.evaluate(x, y, verbose=0)[0] == pytest.approx(loss, rel=0.02, abs=0)


def test_arrays_have_their_targets_scaled_too(cli):
    x = np.random.default_rng(0).uniform(20, 200, (1000, 1))
    np.savez("data.npz", x=x, y=np.hstack([2000 * x + 50000, -500 * x]))
    cli("data=npz", "data.path=data.npz", *GRAPH, "run_dir=run")
    answer = keras.saving.load_model("run/model.keras")(column(100))
    np.testing.assert_allclose(answer, [[250_000, -50_000]], rtol=0.03)


def test_a_noisy_table_ends_with_its_best_epoch_and_the_run_says_how_it_went(cli):
    noisy()
    out, ran = train(cli), summary("run")
    losses = [float(line.split("val_loss ")[1].split()[0]) for line in out.splitlines() if line.startswith("epoch")]
    x, y = load("data.validation_fraction=0.2").validation
    loss, accuracy = keras.saving.load_model("run/model.keras").evaluate(x, y, verbose=0)
    assert [ran["metrics"]["val_loss"], min(losses)] == pytest.approx([loss, loss], rel=1e-3)
    assert losses[ran["kept_epoch"] - 1] == min(losses) < losses[-1]
    assert accuracy >= (y == 0).mean() - 1e-6
    assert [ran["score"]["model"], ran["score"]["constant"]] == pytest.approx([accuracy, (y == 0).mean()])
    for line in (
        "classification of y, 2 classes: no (90%), yes (10%)",
        "2,400 to train on, 600 to validate on",
        "30 of numbers (x0, x1, x2, x3, ...)",
        f"{31 * 256 + 257 * 128 + 129 * 2:,} parameters; optimizer Adam, learning rate 0.001",
        f"a constant guess (no) gets {(y == 0).mean():.4g}",
        "no better than a constant guess",
        "Later epochs overfitted",
    ):
        assert line in out
    assert "The model has overfitted" in train(cli, "train.keep_best=false", "run_dir=last")
    assert summary("last")["metrics"]["val_loss"] > 1.2 * loss


@pytest.mark.parametrize(
    ("held_out", "says"), [([1, 0.5, 0.8], True), ([1, 0.5, 0.51], False), ([1, 1e-4, 3e-4], False), ([], False)]
)
def test_only_a_real_rise_is_overfitting(held_out, says):
    assert bool(list(overfitting({"loss": [1, 0.5, 0.2], "val_loss": held_out}, None))) == says


def test_rare_classes_can_be_weighted_and_each_class_is_scored(cli):
    noisy(1000)
    x, y, weights = load("data.balance_classes=true").train
    assert [weights[y == 0].sum(), weights[y == 1].sum()] == pytest.approx([500, 500])
    assert "weighted accuracy" in train(cli, "data.balance_classes=true", "train.epochs=3")
    x, y = load("data.validation_fraction=0.2").validation
    said = np.argmax(keras.saving.load_model("run/model.keras")(x), 1)
    assert 0.1 < said.mean() < 0.9
    first, *lines = cli("evaluate", "run", "--per-class").out.splitlines()
    assert json.loads(first)["loss"] == pytest.approx(summary("run")["metrics"]["val_loss"], rel=1e-4)
    rows = [list(map(float, line.split()[1:])) for line in lines if line.split()[:1] in (["no"], ["yes"])]
    *scores, counts = metrics.precision_recall_fscore_support(y, said, average=None)
    np.testing.assert_allclose(rows[:2], np.transpose([counts, *scores]), rtol=1e-3)
    assert rows[2:] == metrics.confusion_matrix(y, said).tolist()
    events = EventAccumulator("run").Reload()
    matrix = events.Tensors("validation/confusion matrix")[0].tensor_proto.string_val[0].decode()
    assert "| yes | {:.0f} | {:.0f} |".format(*rows[3]) in matrix
    assert events.Tensors("validation/per-class scores")


@pytest.mark.parametrize("source", [load_wine, load_diabetes])
def test_the_defaults_match_a_linear_model(cli, source):
    x, y = source(return_X_y=True)
    write(**{f"x{number}": values for number, values in enumerate(x.T)}, y=y)
    assert "no better" not in train(cli)
    examples, score = load("data.validation_fraction=0.2"), summary("run")["score"]
    x, y = examples.validation
    if source is load_wine:
        assert score["model"] >= LogisticRegression().fit(*examples.train).score(x, y) - 0.03
    else:
        assert score["model"] <= 1.05 * metrics.mean_absolute_error(y, Ridge().fit(*examples.train).predict(x))


def test_words_dates_and_accents_are_learnt_and_the_export_reads_them_alike(cli):
    random = np.random.default_rng(0)
    fillers = [f"word{number}" for number in range(100)]
    days = [date(2025, 1, 1) + timedelta(int(number)) for number in random.integers(400, size=900)]
    says, cities = random.random(900) < 0.5, random.choice(["Zürich", "Oslo"], 900)
    texts = [" ".join(random.permutation([*random.choice(fillers, 4), "Gebühr!" if one else "fine"])) for one in says]
    y = 100 * says + 50 * (cities == "Oslo") + 200 * np.array([day.weekday() > 4 for day in days]) + 0.5
    write(text=texts, day=[f"{day:%d/%m/%Y}" for day in days], city=cities, y=y)
    assert "1 of words (text), 1 of dates (day), 1 of categories (city)" in train(cli)
    apart = [unicodedata.normalize("NFD", one) for one in ("word1 GEBÜHR word2 word3 word4", " ZÜRICH")]
    new = {"text": [apart[0], "word1 fine word2 word3 word4"], "city": [apart[1], "Oslo"]}
    # A Monday and a Saturday that training never saw, and which could be read with the month first.
    answers = predicted(cli, **new, day=["02/03/2026", "07/03/2026"])
    assert answers == pytest.approx([100, 250], abs=40)
    assert predicted(cli, **new, day=["2026-03-02", "2026-03-07"]) == answers
    cli("export", "run")
    seconds = tf.constant([datetime(2026, 3, day, tzinfo=UTC).timestamp() for day in (2, 7)], tf.float64)
    given = {name: tf.constant(values) for name, values in new.items()} | {"day": seconds}
    exported = tf.saved_model.load("run/saved_model")
    np.testing.assert_allclose(exported.serve(given)[:, 0], answers, rtol=1e-4)


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d %H:%M:%S", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%Y", "%B %d, %Y", "%m/%d/%Y %I:%M %p"]
)
def test_dates_as_people_write_them(form):
    days = [datetime(2025, 1, 3) + timedelta(37 * number) for number in range(12)]
    write(day=[f"{day:%Y-%m-%d}" for day in days], y=[0, 1] * 6)
    clean = load().train[0]
    np.testing.assert_allclose(clean[:, 0], (np.arange(12) - 5.5) / np.arange(12).std(), rtol=1e-6)
    write(day=[f"{day:{form}}" for day in days], y=[0, 1] * 6)
    np.testing.assert_array_equal(load().train[0], clean)


def test_dates_that_read_either_way_or_have_a_mistake_are_refused():
    write(day=["01/02/2026", "02/01/2026"], y=[0, 1])
    refused("data.day_first")
    assert [load(f"data.day_first={first}").train[0][0, 0] for first in ("true", "false")] == [1, -1]
    write(day=[*(f"2026-01-{day}" for day in range(10, 19)), "2026-02-30"], y=[0, 1] * 5)
    refused("holds dates, but data row 10 has '2026-02-30'")


@pytest.mark.parametrize("first", ["6.5,148,1", "5.1,3.5,setosa", "3,148,200", "x,p,setosa"])
def test_a_first_line_of_data_is_no_header(first):
    Path("table.csv").write_text(f"{first}\n" + first.replace("setosa", "other").replace(",1", ",2", 1) + "\n")
    Path("table.csv").write_text(Path("table.csv").read_text() + first.replace(first.split(",")[0], "7", 1) + "\n")
    refused("data.header=false", f"data.target={first.split(',')[-1]}")


@pytest.mark.parametrize("names", ["0,1,y", "2019,2020,y", "400,402,405,406,410,411,415,420,y"])
def test_names_may_be_numbers(names):
    Path("table.csv").write_text(f"{names}\n" + "".join("5," * names.count(",") + f"{y}\n" for y in "ab"))
    assert len(load().train[0]) == 2


def test_a_file_without_a_header_is_read_by_place(cli):
    Path("table.csv").write_text("".join(f"{2 * x + 0.5},{x},7\n" for x in range(200)))
    assert "200 to train on" in train(cli, "data.header=false", "data.target=column1", "data.validation_fraction=0")
    Path("new.csv").write_text("100,7\n")
    alone = predicted(cli)
    Path("new.csv").write_text("0,100,7\n")
    assert alone == predicted(cli) == [pytest.approx(200, rel=0.1)]


def test_words_that_stand_for_a_missing_number():
    values = [number if number % 4 else "unknown" for number in range(100)]
    write(x=values, y=[0, 1] * 50)
    clean = load().train[0]
    assert clean[:, 1].tolist() == [1, 0, 0, 0] * 25
    for word in ("refused", -999):
        write(x=[word if value == "unknown" else value for value in values], y=[0, 1] * 50)
        if word == "refused":
            refused("data row 1 has 'refused'.*data.missing")
        np.testing.assert_array_equal(load(f"data.missing=[{word}]").train[0], clean)


def test_classes_are_read_as_meant():
    for names in (["Mild", "None"], ["+", "-"], ["known", "unknown"]):
        write(x=names, y=names)
        examples = load()
        assert (examples.description.class_names, examples.train[0].tolist()) == (names, [[1, 0, 0], [0, 1, 0]])
    write(x=range(4), y="aAbB")
    refused("both A and a.*data.match_case")
    examples = load("data.match_case=true")
    assert [examples.description.class_names[y] for y in examples.train[1]] == list("aAbB")
    assert load(trained_on=examples.description).train[1].tolist() == examples.train[1].tolist()
    assert load("data.match_case=false").train[1].tolist() == [0, 0, 1, 1]
    write(x=range(3), y=["EU", "NA", "AS"])
    refused(r"'NA' counts as missing; 'data.missing=\[\]'")
    assert load("data.missing=[]").description.class_names == ["AS", "EU", "NA"]


@pytest.mark.parametrize("y", [["a", "", "b", "NA"], [0.5, "", 1.5, "?"]])
def test_rows_without_a_target_can_be_left_out(y):
    write(x=[1, 100, 3, 100], y=y)
    refused("data.drop_unlabelled=true")
    assert load("data.drop_unlabelled=true").train[0].tolist() == [[-1], [1]]


def test_predict_gives_a_row_for_each_with_the_other_columns(cli):
    write(id=range(30), x=range(30), z=range(30), y=["a", "b", "=c"] * 10)
    train(cli, "data.ignore=[id]", "train.steps=1")
    ids = ["007", "", "NA", "=1+1", ""]
    rows = predict(cli, "--probabilities", id=ids, x=[1, "", 3, 4, ""], z=[1, "", 3, 4, ""], y=["a", "", "", "", ""])
    assert [row["id"] for row in rows] == ["007", "", "NA", "'=1+1", ""]
    assert list(rows[0]) == ["id", "prediction", "probability", "probability_=c", "probability_a", "probability_b"]
    x = np.array([[0.0, 0.0]] * 5)
    scale = json.loads(Path("run/data.json").read_text())["encoding"]["columns"][0]
    x[[0, 2, 3]] = (column(1, 3, 4) - scale["mean"]) / scale["scale"]
    chances = [list(map(float, list(row.values())[3:])) for row in rows]
    np.testing.assert_allclose(chances, tf.nn.softmax(keras.saving.load_model("run/model.keras")(x)), atol=1e-5)


def test_predict_reads_numbers_as_training_did(cli):
    write(separator=";", x=[f"{2 + n // 1000}.{n % 1000:03},5" for n in range(0, 3000, 30)], y=np.arange(100) + 0.5)
    train(cli, "train.epochs=3")
    assert predicted(cli, x=["2.500"]) == predicted(cli, x=["2500"])
    assert predicted(cli, "data.decimal=point", x=["2.500"]) == predicted(cli, x=["2.5"])
    Path("new.csv").write_text("x\n2500\n\n2500\n")
    assert len(predicted(cli)) == 3


@pytest.mark.parametrize(
    "overrides",
    [
        ["metrics=[auc,precision,recall,accuracy]"],
        ["loss=binary_crossentropy", "metrics=[auc]", "train.monitor=val_auc"],
        ["metrics=[auc]", "model=custom", "model._target_=user_project.own_layer"],
    ],
    ids=["metrics", "loss", "own model"],
)
def test_binary_losses_and_metrics_work_on_two_classes(cli, overrides):
    random = np.random.default_rng(0)
    x = random.normal(size=300)
    y = x + random.normal(size=300) > 0
    write(x=x, y=np.where(y, "yes", "no"))
    train(cli, *overrides, "train.epochs=5")
    shutil.copy("table.csv", "new.csv")
    chances = [float(row["probability_yes"]) for row in predict(cli, "--probabilities")]
    scored = json.loads(cli("evaluate", "run", "data.path=new.csv").out)
    expected = [metrics.roc_auc_score(y, chances), metrics.log_loss(y, chances)]
    assert [scored["auc"], scored["loss"]] == pytest.approx(expected, rel=0.01)


def test_evaluate_takes_a_binary_metric_and_a_misfit_is_refused_by_name(cli):
    write(x=range(40), y=["no"] * 20 + ["yes"] * 20)
    train(cli, "train.epochs=20")
    assert json.loads(cli("evaluate", "run", "metrics=[auc]").out)["auc"] == pytest.approx(1)
    node = "metrics=[{_target_: keras.metrics.AUC, name: area}]"
    assert json.loads(cli("evaluate", "run", node).out)["area"] == pytest.approx(1)
    write(x=range(30), y="abc" * 10)
    for key in ("metrics=[auc]", "metrics=[f1_score]", "loss=binary_crossentropy", "loss=categorical_crossentropy"):
        assert "does not fit labels of 3 classes" in cli(*TABLE, key, status=2).err


def test_a_lone_column_may_have_decimal_commas_without_quotes(cli):
    write(x=np.arange(40) / 4, y=np.arange(40) + 0.5)
    train(cli, "train.epochs=3")
    expected = predicted(cli, x=["1.5", "2", "NA", "-7.25"])
    Path("new.csv").write_text("x\n1,5\n2\nNA\n-7,25\n")
    assert predicted(cli) == expected
    Path("table.csv").write_text("y\n1,5\n2,25\n")
    refused("no column but y to learn from")


def test_a_long_table_is_encoded_as_numpy_would():
    random = np.random.default_rng(0)
    x, counts = random.normal(size=9000).round(4), random.integers(1000, size=9000)
    kinds, y = random.integers(3, size=9000), np.arange(9000) + 0.5
    write(x=x, count=counts, comma=[str(one).replace(".", ",") for one in x], kind=[f"k{one}" for one in kinds], y=y)
    examples, numbers = load("data.validation_fraction=0.1"), np.stack([x, counts, x], 1)
    trained = numbers[examples.train[1][:, 0].astype(int)]
    expected = np.hstack([(numbers - trained.mean(0)) / trained.std(0), np.eye(4)[kinds]])
    for inputs, targets in (examples.train, examples.validation):
        np.testing.assert_allclose(inputs, expected[targets[:, 0].astype(int)], atol=1e-6)


@pytest.mark.parametrize(
    ("form", "last", "meant"),
    [
        ("{}.25", "1,200.5", 1200.5),
        ("{},25", "1.200", 1200),
        ("{}", "2.5", 2.5),
        ("{}", "1.200", "data.decimal"),
        *(("{}.25", one, f"data row 1501 has '{one}'") for one in ("2,5", "1_000", "inf", "1e999", "0x10")),
    ],
)
def test_the_last_cell_of_a_long_column_is_checked_like_the_first(form, last, meant):
    write(separator=";", x=[*map(form.format, range(1500)), last], y=["a", "b"] * 750 + ["a"])
    if isinstance(meant, str):
        refused(meant)
        return
    x = np.append(np.arange(1500) + 0.25 * (form != "{}"), meant)
    np.testing.assert_allclose(load().train[0][:, 0], (x - x.mean()) / x.std(), atol=1e-6)


def test_a_file_of_empty_quotes_is_refused():
    Path("table.csv").write_text('""\n""\n')
    refused("no column y")


def test_a_wide_table_takes_no_query_for_each_column(monkeypatch):
    x = np.random.default_rng(0).normal(size=(640, 10)).round(4)
    write(
        **{f"x{number}": values for number, values in enumerate(x)},
        **{f"k{n}": "ab" * 5 for n in range(99)},
        y=[0, 1] * 5,
    )
    queries, run = [], TableFile.arrays
    monkeypatch.setattr(TableFile, "arrays", lambda *given: queries.append(given) or run(*given))
    np.testing.assert_allclose(load().train[0][:, :640], (x.T - x.mean(1)) / x.std(1), atol=1e-5)
    assert len(queries) < 10


def test_a_table_run_of_an_earlier_release_resumes_and_predicts_as_it_did(cli):
    """Its dates are categories, its target is not scaled, and its config lacks the later keys."""
    stored = REPOSITORY / "tests/table_run"
    shutil.copytree(stored / "run", "run")
    shutil.copy(stored / "table.csv", "new.csv")
    assert predicted(cli) == pytest.approx(json.loads((stored / "predictions.json").read_text())["4"], rel=1e-4)
    cli("resume", "run", "data.path=new.csv", "train.epochs=6")
    assert predicted(cli) == pytest.approx(json.loads((stored / "predictions.json").read_text())["6"], rel=1e-4)


def test_the_command_of_an_earlier_release_still_finds_its_run(cli):
    shutil.copytree(REPOSITORY / "tests/table_run", ".", dirs_exist_ok=True)
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("table.csv", str(Path("table.csv").resolve())))
    command = ["model.widths=[4]", "optimizer.learning_rate=0.1", "train.epochs=4", "checkpoint.keep=1"]
    assert "holds this run finished" in train(cli, *command)
