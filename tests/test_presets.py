"""`model=preset`, on tiny presets with random weights. Plain KerasHub and NumPy give the answers."""

import csv
import io
import json
import shutil
import sys
from pathlib import Path

import keras_hub
import tiny_presets
import yaml
from support import *
from tiny_presets import POSITIONS, sentences

from trainer.config.loading import amend
from trainer.data import loading, text_files
from trainer.errors import BadInput
from trainer.models import assembly
from trainer.storage import checkpoints

TEXTS = sentences(22, most_words=6)
ONE_UPDATE = ["optimizer=sgd", "optimizer.learning_rate=0.5", "train.steps=1", "train.batch_size=64"]
ALL_ROWS = "data.validation_fraction=0"


@pytest.fixture(scope="module")
def presets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("presets")
    for make in (tiny_presets.language_model, tiny_presets.text_classifier, tiny_presets.image_classifier):
        make(folder / make.__name__)
    return folder


@pytest.fixture
def language(presets):
    Path("texts.jsonl").write_text("".join(json.dumps({"id": 1, "line": text}) + "\n" for text in TEXTS))
    shutil.copytree(presets / "language_model", "base")
    return ["model=preset", "model.name=base", "data=text", "data.path=texts.jsonl", *GRAPH, "run_dir=run"]


@pytest.fixture
def reviews(presets):
    rows = [f"{n},ann,{text},{'yes' if 'good' in text else 'no'}\n" for n, text in enumerate(TEXTS)]
    Path("reviews.csv").write_text("id,author,review,liked\n" + "".join(rows))
    data = ["data=csv", "data.path=reviews.csv", "data.target=liked"]
    return ["model=preset", f"model.name={presets / 'text_classifier'}", *data, *GRAPH, "run_dir=run"]


def loaded(run="run"):
    return keras.saving.load_model(Path(run, "model.keras"))


def served(strings, endpoint="serve"):
    exported = tf.saved_model.load("run/saved_model")
    return getattr(exported, endpoint)(tf.constant(strings))


def table(result):
    return list(csv.DictReader(io.StringIO(result.out)))


def training_stream(overrides, batch_size):
    config = compose(overrides)
    examples = loading.load(config)
    return loading.for_model(examples, assembly.build(config, examples.description)).train.batched(batch_size, True)


def test_an_update_of_a_language_model_is_keras_hubs(cli, language):
    cli(*language, *ONE_UPDATE, ALL_ROWS)
    task = keras_hub.models.CausalLM.from_preset("base")
    task.preprocessor.sequence_length = POSITIONS
    x, y, real = task.preprocessor(TEXTS)
    chances = np.take_along_axis(np.asarray(tf.nn.log_softmax(task(x))), np.asarray(y)[..., None], -1)[..., 0]
    assert summary("run")["metrics"]["loss"] == pytest.approx(-chances[np.asarray(real)].mean(), rel=1e-5)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="mean_with_sample_weight")
    task.compile(keras.optimizers.SGD(0.5), loss, jit_compile=False)
    task.fit(TEXTS, batch_size=64, verbose=0)
    assert_same_weights(loaded(), task)
    expected = task.evaluate(TEXTS, batch_size=64, verbose=0)
    scored = json.loads(cli("evaluate", "run").out)
    assert [scored["loss"], scored["accuracy"]] == pytest.approx(expected, rel=1e-4)


def test_replicas_under_xla_make_the_same_update(cli, language):
    cli(*language, *ONE_UPDATE)
    cli(*language, *ONE_UPDATE, *replicas(2), *XLA, "run_dir=two")
    assert_same_weights(loaded(), loaded("two"))


def test_batches_have_a_few_lengths_and_start_with_the_longest(language):
    stream = training_stream([*language, ALL_ROWS], 3)
    first, again, second = (list(stream.open_pass(number).as_numpy_iterator()) for number in (0, 0, 1))
    np.testing.assert_equal(first, again)
    assert [y.tolist() for _, y, _ in first] != [y.tolist() for _, y, _ in second]
    for batches in (first, second):
        shapes = [y.shape for _, y, _ in batches]
        assert shapes[0] == (3, 32) and {length for _, length in shapes} == {8, 16, 32}
        assert sorted(rows for rows, _ in shapes) == [1] + [3] * 7
        # Each letter is a token but for "th", and each text has an end.
        assert sum(real.sum() for *_, real in batches) == sum(len(one) - one.count("th") + 1 for one in TEXTS)


def test_a_long_text_is_cut_into_windows_that_lose_nothing(language):
    text = "\n".join(sentences(600, most_words=6))
    Path("long.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    config = compose([*language, "data.path=long.txt", "data.length=16"])
    examples = loading.load(config)
    task = assembly.build(config, examples.description)
    examples, tokenizer = loading.for_model(examples, task), task.preprocessor.tokenizer
    parts = [
        tokenizer.detokenize([token for _, y, real in part.in_order(64) for token in y[real > 0].numpy().tolist()])
        for part in (examples.train, examples.validation)
    ]
    assert "".join(parts).replace("<|endoftext|>", "") == text
    assert len(parts[1]) / len(text) == pytest.approx(0.1, abs=0.01)


def test_lora_resumes_exactly_from_a_checkpoint_without_the_base(cli, language):
    lora = [*language, "model.lora_rank=2", "deterministic=true", "train.batch_size=4", "optimizer.learning_rate=0.02"]
    cli(*lora, "train.steps=8", "run_dir=whole")
    cli(*lora, "train.epochs=1", "train.keep_best=true")
    base = keras_hub.models.CausalLM.from_preset("base")
    tensors = checkpoints.load_newest(Path("run/checkpoints")).tensors
    # Two factors and a bias, for the query and for the value.
    assert len([name for name, one in tensors.items() if name.startswith("model/") and one.dtype == "float32"]) == 6
    stored = tf.train.list_variables(str(checkpoints.listed(Path("run/checkpoints"))[-1] / "tensors"))
    assert list(base.backbone.token_embedding.embeddings.shape) not in [shape for _, shape in stored]

    cli(*lora, "train.steps=3", "run_dir=parts")
    cli("resume", "parts", "train.steps=8")
    np.testing.assert_array_equal(saved_weights("parts"), saved_weights("whole"))
    changed = [
        (one.numpy() != other.numpy()).any() for one, other in zip(loaded("whole").weights, base.weights, strict=True)
    ]
    assert sum(changed) == 4
    # The saved model has the factors merged into its kernels, and scores as the one that trained.
    scored = json.loads(cli("evaluate", "whole").out)["loss"]
    assert scored == pytest.approx(summary("whole")["metrics"]["val_loss"], rel=1e-5)

    tiny_presets.language_model("base", seed=1)
    assert "have changed since this run began" in cli("resume", "parts", "train.steps=9", status=2).err
    Path("texts.jsonl").write_text(Path("texts.jsonl").read_text().replace("good", "doog"))
    assert "data set" in cli("resume", "parts", "train.steps=9", status=2).err


def test_lora_still_trains_after_initial_weights(cli, language):
    cli(*language, *ONE_UPDATE, "run_dir=first")
    cli(*language, *ONE_UPDATE, "model.lora_rank=2", "train.initial_weights=first")
    pairs = zip(loaded().get_weights(), loaded("first").get_weights(), strict=True)
    assert sum((one != other).any() for one, other in pairs if one.ndim == 3) == 2


def test_a_language_model_generates_and_exports_without_its_base(cli, language):
    cli(*language, "train.steps=2", "model.lora_rank=2")
    shutil.rmtree("base")
    task, prompts = loaded(), ["bad", "=good film is"]
    task.compile(sampler="greedy", jit_compile=False)
    expected = [task.generate(one, max_length=1 + len(one) + 5, strip_prompt=True) for one in prompts]
    Path("prompts.txt").write_text("bad\n\n=good film is\n")
    rows = table(cli("predict", "run", "prompts.txt", "--max-tokens", 5))
    assert [row["text"] for row in rows] == ["bad", "'=good film is"]
    assert [row["prediction"].removeprefix("'").replace("!", "") for row in rows] == expected
    assert table(cli("predict", "run", "bad", "--max-tokens", 5)) == rows[:1]
    assert table(cli("predict", "run", "bad", "--max-tokens", 5, "--temperature", 9)) != rows[:1]
    assert "does not exist" in cli("predict", "run", "promts.txt", status=2).err
    assert "Shorten it" in cli("predict", "run", "bad " * 10, status=2).err

    x = task.preprocessor.generate_preprocess(prompts)
    cli("export", "run")
    np.testing.assert_allclose(served(prompts), task(x), atol=1e-5)
    generated = [text.decode().replace("!", "") for text in served(prompts, "generate").numpy()]
    assert generated == task.generate(prompts, strip_prompt=True)
    cli("export", "run", "--format", "preset")
    np.testing.assert_allclose(keras_hub.models.CausalLM.from_preset("run/preset")(x), task(x), atol=1e-6)


def test_a_text_classifier_learns_under_lora(cli, reviews):
    cli(*reviews, "model.lora_rank=2", "optimizer.learning_rate=0.02", "train.epochs=30", ALL_ROWS)
    task, labels = loaded(), np.array(["good" in text for text in TEXTS], "int32")
    logits = task.predict(TEXTS, verbose=0)
    assert (logits.argmax(-1) == labels).mean() > 0.9
    loss = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True).numpy().mean()
    assert json.loads(cli("evaluate", "run").out)["loss"] == pytest.approx(loss, rel=1e-3)
    again = cli("evaluate", "run", "data=csv", "data.path=reviews.csv", "data.target=liked")
    assert json.loads(again.out)["loss"] == pytest.approx(loss, rel=1e-3)

    assert "another kind of data" in cli("evaluate", "run", "data=text", "data.path=reviews.csv", status=2).err
    saved = ["model=saved", "model.path=run", "data=csv", "data.path=reviews.csv", "data.target=liked"]
    assert "train.initial_weights=RUN" in cli(*saved, status=2).err

    Path("new.txt").write_text("\n".join(TEXTS))
    rows = table(cli("predict", "run", "new.txt"))
    assert [row["prediction"] for row in rows] == np.array(["no", "yes"])[logits.argmax(-1)].tolist()
    np.testing.assert_allclose(
        [float(row["probability"]) for row in rows], np.max(tf.nn.softmax(logits), -1), atol=1e-5
    )
    from_table = table(cli("predict", "run", "reviews.csv"))
    assert [{name: row[name] for name in rows[0]} for row in from_table] == rows
    assert [row["id"] for row in from_table] == list(map(str, range(len(rows))))
    assert table(cli("predict", "run", TEXTS[0]))[0]["prediction"] == rows[0]["prediction"]
    cli("export", "run")
    np.testing.assert_allclose(served(TEXTS), logits, atol=1e-5)


def test_an_image_classifier_uses_the_presets_converter(cli, presets):
    files = tiny_presets.image_folder()
    run = ["model=preset", f"model.name={presets / 'image_classifier'}", "data=images", "data.path=images", *GRAPH]
    assert "no query or value layers" in cli(*run, "model.lora_rank=2", status=2).err
    cli(*run, "train.epochs=1", "data.augment=true", "run_dir=run")
    cli("resume", "run", "train.epochs=2")
    assert json.loads(Path("run/data.json").read_text())["input_shape"] == [16, 16, 3]
    logits = loaded().predict(
        np.stack([keras.utils.img_to_array(keras.utils.load_img(one)) for one in files]), verbose=0
    )
    loss = keras.losses.sparse_categorical_crossentropy(np.repeat([0, 1], 6), logits, from_logits=True).numpy().mean()
    assert json.loads(cli("evaluate", "run", "data.path=images").out)["loss"] == pytest.approx(loss, rel=1e-4)
    chances = [float(row["probability"]) for row in table(cli("predict", "run", "images"))]
    np.testing.assert_allclose(chances, np.max(tf.nn.softmax(logits), -1), atol=1e-5)
    cli("export", "run")
    np.testing.assert_allclose(served([one.read_bytes() for one in files]), logits, atol=1e-4)


def test_a_preset_changes_the_defaults_and_every_key_wins():
    def chosen(*overrides):
        config = compose(["model=preset", "model.name=any", "data=text", "data.path=any", *overrides])
        return config.optimizer["learning_rate"], config.train.batch_size, config.train.epochs, config.data["length"]

    assert chosen() == chosen("optimizer=adamw") == (5e-5, 8, 3, None)
    assert chosen("model.lora_rank=4", "train.steps=9000") == (5e-4, 8, None, None)
    usual = ["optimizer.learning_rate=0.001", "train.batch_size=64", "train.epochs=20", "data.length=64"]
    assert chosen(*usual) == (0.001, 64, 20, 64)


def test_a_run_records_what_ran(cli, language):
    cli(*language, "train.steps=4", "schedule=linear", "optimizer.learning_rate=0.5", "checkpoint.enabled=false")
    saved = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (saved["model"]["name"], saved["train"]["batch_size"]) == (str(Path("base").resolve()), 8)
    rates = next(values for tag, values in scalars("run").items() if "learning_rate" in tag)
    assert rates[-1] == (4, pytest.approx(0.125))
    assert amend(saved, ["data=text", "data.path=other.txt"]).data["length"] is None


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["model.name=gpt2_base"], "Did you mean gpt2_base_en?"),
        (["model.name=some/folder"], "is no folder"),
        (["model.name=."], "has no config.json"),
        (["model.lora_rank=0"], "above 0"),
        (["model.lora_layers=[key]"], "Add model.lora_rank"),
        (["model.lora_rank=2", "model.lora_layers=[keys]"], "Did you mean key?"),
        (["data.length=33"], "more than the 32 tokens"),
        (["data.text=lines"], "line 1 has no field lines"),
    ],
)
def test_what_cannot_be_trained_is_refused(cli, language, overrides, message):
    assert message in cli(*language, *overrides, status=2).err
    assert not Path("run").exists()


def test_the_preset_and_the_data_must_suit_each_other(cli, language, reviews, monkeypatch):
    assert "needs data=text" in cli("model=preset", "model.name=base", status=2).err
    assert "as a text classifier" in cli(*reviews, "model.name=base", status=2).err
    Path("reviews.csv").write_text("title,body,liked\nit is good,the film is good,yes\nit is bad,the film is bad,no\n")
    assert "data.text=[title,body]" in cli(*reviews, status=2).err
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    assert "keras-fast-trainer[hub]" in cli(*language, status=2).err


@pytest.mark.parametrize(
    "contents, fields, expected",
    [
        ('\ufeff{"text": "a", "by": "me"}\r\n\r\n{"Text": "e\\u0301\u2028"}', None, ["a", "é\u2028"]),
        ('"a"\n"b"\n', None, ["a", "b"]),
        ('{"q": "a", "r": "b"}', ["q", "r"], ["a\nb"]),
        ('{"q": "a", "r": "b"}', None, r"data.text=\[q,r\]"),
        ('{"text": "a"}\n\n{"text": "b', None, "line 3 is not valid JSON"),
        ('[\n  {"text": "a"},\n  {\n    "text": "b"\n  }\n]\n', None, ["a", "b"]),
        ('[\n  {"text": "a"},\n  {"text" "b"}\n]', None, "line 3 is not valid JSON"),
        ('["a", 1]', None, "item 2 is no JSON object"),
        ("[]", None, "has no text"),
        ('{"day": "Monday"}\n{"day": "Friday", "text": "b"}', None, "line 1 has no field text"),
        ('{"day": "Monday", "body": null}\n{"day": "Friday", "body": "b"}', None, "fields day, body"),
        ('{"text": "a"}\n{"txt": "b"}', None, "line 2 has no field text"),
        ('{"text": null}', None, "line 1 has null for text"),
        ('{"text": "\\ud83d"}', None, "line 1 has half"),
        (" \n", None, "has no text"),
    ],
)
def test_json_lines_as_people_save_them(contents, fields, expected):
    Path("texts.jsonl").write_bytes(contents.encode())
    if isinstance(expected, list):
        assert text_files.each_text(Path("texts.jsonl"), "utf-8", fields) == expected
    else:
        with pytest.raises(BadInput, match=expected):
            text_files.each_text(Path("texts.jsonl"), "utf-8", fields)
