"""Training on stand-in GPUs gives what the CPU gives."""

import json
import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import *

from trainer.compilation.plan import Plan
from trainer.feeds import feed_for
from trainer.feeds.arrays import Cursors

FASHION_MNIST = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")  # where Debian puts it
SMALL = {
    "mlp": [],
    "convnet": ["model.filters=[4,8]", "model.dropout=0"],
    "resnet": ["model.blocks=1", "model.filters=[4,8]"],
    "transformer": ["model.depth=1", "model.width=16"],
    "lstm": ["model.units=8"],
}


def experiment(gpus):
    return ["+experiment=xla_gpu"] if gpus == 1 else ["+experiment=multi_gpu", "distribute.all_reduce=ring"]


@one_and_two_gpus
@pytest.mark.parametrize("model", SMALL)
def test_the_experiments_train_resume_and_export_with_the_cpu_s_weights(gpus, model, cli, process):
    common = [f"model={model}", *SMALL[model], *idx_folder(), "optimizer=sgd", "train.batch_size=16"]
    cli(*experiment(gpus), *common, "train.steps=4", "run_dir=mixed")
    ran = summary("mixed")["effective"]
    assert (ran["device_type"], ran["replicas"], ran["precision"]) == ("GPU", gpus, "mixed_bfloat16")
    assert ran["jit_compile"] and not ran["rewrites"]

    cli(*experiment(gpus), *common, "compile.precision=float32", "train.steps=2", "run_dir=gpu")
    cli("resume", "gpu", "train.steps=5")
    # This process has no stand-in.
    without_gpus = {"env": {key: value for key, value in os.environ.items() if "PLUGGABLE" not in key}}
    process(*common, *GRAPH, *replicas(gpus), "train.steps=5", "run_dir=cpu", **without_gpus)
    assert (summary("gpu")["resumed_from_step"], summary("cpu")["effective"]["device_type"]) == (2, "CPU")
    np.testing.assert_allclose(saved_weights("gpu"), saved_weights("cpu"), atol=2e-5)
    assert json.loads(cli("evaluate", "gpu").out)["loss"] == pytest.approx(summary("cpu")["metrics"]["val_loss"], 1e-4)

    cli("export", "gpu")
    assert b"Cudnn" not in Path("gpu/saved_model/saved_model.pb").read_bytes()
    served = tf.saved_model.load("gpu/saved_model")
    with tf.device("CPU:0"):
        x = tf.random.stateless_uniform([2, 28, 28], [0, 0], maxval=255)
        np.testing.assert_allclose(served.serve(x), keras.saving.load_model("cpu/model.keras")(x), atol=1e-3)


@pytest.mark.skipif(
    not (Path(FASHION_MNIST).is_dir() or os.environ.get("CI")),
    reason="Install Debian's dataset-fashion-mnist, or set FASHION_MNIST to its folder.",
)
@one_and_two_gpus
def test_the_experiments_learn_fashion_mnist_from_its_bytes(gpus, cli):
    import standin

    data = ["data=idx", f"data.path={FASHION_MNIST}", "train.batch_size=128", "model.widths=[64]"]
    cli(*experiment(gpus), *data, "train.epochs=1", "run_dir=run")
    assert summary("run")["metrics"]["val_accuracy"] > 0.8
    assert standin.traffic()["bytes to host"] < 10_000 * 28 * 28  # less than the test images, once


@pytest.mark.gpus(1)
def test_arrays_of_every_type_and_width_are_gathered_on_the_gpu():
    import standin

    random = np.random.default_rng(0)
    kinds = ["uint8", "int8", "uint16", "int16", "uint32", "uint64", "int32", "int64", "bool"]
    for kind, shape in zip(kinds, [(), (3,), (2, 5), (8,), (3,), (2,), (4,), (), (3,)], strict=True):
        limits = (0, 1) if kind == "bool" else (np.iinfo(kind).min, np.iinfo(kind).max)
        x = random.integers(*limits, (1000, *shape), kind, endpoint=True)
        feed = feed_for(adapted(x, batch_size=7), select(compose([]).distribute))
        reader, _ = feed.reader(1)
        before = standin.traffic()["bytes to host"]
        [shard] = Cursors(feed.devices).next_shards(reader, feed.spec)
        assert standin.traffic()["bytes to host"] - before < 100, kind  # shapes, since this runs eagerly
        np.testing.assert_array_equal(shard.batch, x[:7], kind)


@one_and_two_gpus
def test_streams_accumulation_and_short_batches_give_keras_s_answer(gpus):
    from test_fit_inputs import ARGUMENTS, optional_input, ragged, strings

    for name in (
        "validation_split",
        "class_weight",
        "dataset",
        "unknown_length",
        "generator",
        "py_dataset",
        "py_dataset_workers",
    ):
        assert_like_keras(classifier, lambda name=name: {"epochs": 2} | ARGUMENTS[name](), [*XLA, *mirrored(gpus)])
    for case in (strings, ragged, optional_input):
        assert_like_keras(lambda case=case: case()[0], lambda case=case: case()[1], [*GRAPH, *mirrored(gpus)])
    ours, theirs, (x, y) = seeded(classifier), seeded(classifier), classes(41)
    theirs.fit(x, y, batch_size=8, shuffle=False, verbose=0)
    stream = tf.data.Dataset.from_tensor_slices((x, y)).batch(4)
    fit(ours, stream, overrides=[*XLA, *mirrored(gpus), "train.accumulation_steps=2"])
    assert_same_weights(ours, theirs)


@one_and_two_gpus
def test_a_stream_resumes_though_it_was_read_ahead(gpus, cli):
    common = [*custom("busy", "stream"), *XLA, *mirrored(gpus), "train.batch_size=16"]
    cli(*common, "train.steps=30", "run_dir=whole")
    cli(*common, "train.steps=17", "run_dir=run")
    cli("resume", "run", "train.steps=30")
    np.testing.assert_array_equal(saved_weights("run"), saved_weights("whole"))


@one_and_two_gpus
def test_divergence_is_found_at_its_step_though_the_block_runs_on(gpus):
    def make():
        optimizer = keras.optimizers.AdamW(0.01, use_ema=True)
        return classifier(layers.BatchNormalization(), optimizer=optimizer)

    x, y = classes(80)
    x[33] = np.nan
    for mode, step, updates in ((XLA, 9, 8), (GRAPH, 9, 8), ([*XLA, "train.accumulation_steps=3"], 9, 2)):
        ours, good, overrides = seeded(make), seeded(make), [*mode, *mirrored(gpus)]
        with pytest.raises(trainer.Diverged, match=f"at step {step}\\."):
            fit(ours, x, y, batch_size=4, overrides=overrides)
        rows = 24 if updates == 2 else 32
        fit(good, x[:rows], y[:rows], batch_size=4, overrides=overrides)
        assert int(ours.optimizer.iterations) == updates
        for own, expected in zip(ours.optimizer.variables, good.optimizer.variables, strict=True):
            np.testing.assert_array_equal(own, expected)
        ours.optimizer.finalize_variable_values(ours.trainable_weights)
        assert_same_weights(ours, good, 0)


@pytest.mark.gpus(2)
def test_an_overflow_skips_its_update_and_training_goes_on():
    model = line(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.25), initial_scale=2.0**15))
    fit(model, column(1, 1e20, 1, 1), column(1, 1e18, 2, 2), batch_size=2, overrides=[*XLA, *mirrored(2), "run_dir=r"])
    assert slope(model) == pytest.approx(1.0)  # the second batch alone: 0.25 * 2 * 2
    assert (float(model.optimizer.dynamic_scale), summary("r")["skipped_updates"]) == (2.0**14, 1)


@pytest.mark.gpus(1)
def test_a_token_id_out_of_range_is_not_read_as_zeros():
    model = keras.Sequential([keras.Input((2,), dtype="int32"), layers.Embedding(4, 2), layers.Flatten()])
    model.compile("sgd", "mse")
    _, ready = prepared(model, data=(np.array([[1, 3]]), np.zeros((1, 4))))
    graph = ready.session.program(Plan(), ready.feed).over_arrays.trace(*ready.feed.reader(1)).graph.as_graph_def()
    # The stand-in's gather is the CPU's, which refuses the id itself, so this looks for the NaN that a GPU needs.
    constants = [node.attr["value"].tensor for one in graph.library.function for node in one.node_def]
    assert any(np.isnan(constant.float_val).any() for constant in constants)


@pytest.mark.gpus(2)
def test_two_workers_with_two_gpus_each_and_uneven_shares(process, cli):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import standin")
    paths = os.pathsep.join(["site", *(str(REPOSITORY / folder) for folder in ("tests", "tests/standin_gpu"))])
    common = [*SHARING, "+data.form=uncounted", *XLA, "train.batch_size=8", "train.epochs=3"]
    workers = ["distribute=multi_worker", "distribute.local_workers=2", "distribute.all_reduce=ring"]
    process(*common, *workers, "run_dir=two", env=os.environ | {"PYTHONPATH": paths})
    cli(*common, "run_dir=one")
    assert summary("two")["devices"] == ["worker0/GPU:0", "worker0/GPU:1", "worker1/GPU:0", "worker1/GPU:1"]
    np.testing.assert_allclose(saved_weights("two"), saved_weights("one"), atol=1e-5)
