"""Copies to the host, each of which makes the host wait for a GPU, counted on the stand-in."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import *

from trainer.engine import blocks

STEPS, BATCH = 400, 8
PIXELS = np.random.default_rng(0).integers(50, size=(STEPS * BATCH, 61), dtype="uint8")
FLOATS, LABELS = PIXELS.astype("float32") / 50, PIXELS[:, 0].astype("int32") % 3
CASES = {
    "float32 arrays": lambda: ([], FLOATS, LABELS),
    "uint8 arrays": lambda: ([layers.Rescaling(0.02)], PIXELS, LABELS.astype("uint8")),
    "embedding": lambda: ([layers.Embedding(50, 4), layers.Flatten()], PIXELS.astype("int32"), LABELS),
    "tf.data": lambda: ([], tf.data.Dataset.from_tensor_slices((FLOATS, LABELS)).batch(BATCH), None),
}


@pytest.fixture(autouse=True)
def blocks_of_an_epoch(monkeypatch):
    """Each block copies its results, and a busy machine would cut an epoch into more of them."""
    monkeypatch.setattr(blocks, "BLOCK_SECONDS", 3600.0)


def per_step(case, overrides):
    import standin

    first, x, y = CASES[case]()
    model = keras.Sequential([keras.Input((61,)), *first, layers.Dense(3)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    marks = []
    mark = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: marks.append(standin.traffic()))
    fit(model, x, y, batch_size=None if y is None else BATCH, epochs=3, callbacks=[mark], overrides=overrides)
    return {key: (marks[2][key] - marks[1][key]) / STEPS for key in marks[0]}


@one_and_two_gpus
@pytest.mark.parametrize("mode", ["xla", "graph"])
def test_a_steady_step_does_not_wait_for_the_host(gpus, mode):
    for case in CASES:
        traffic = per_step(case, [f"compile={mode}", *mirrored(gpus)])
        assert traffic["copies to host"] <= 0.25 + gpus * (mode == "graph"), case
        assert traffic["bytes to host"] < 10, case
        if case != "tf.data":
            assert traffic["copies to device"] <= 0.25, case


@pytest.mark.gpus(2)
@pytest.mark.parametrize("more", ["train.accumulation_steps=4", "compile.precision=mixed_float16"])
def test_nor_does_one_on_a_ring_that_accumulates_or_scales_its_loss(more):
    assert per_step("uint8 arrays", [*XLA, *mirrored(2, "ring"), more])["copies to host"] <= 0.25


@one_and_two_gpus
def test_a_stream_s_batches_reach_each_gpu_before_their_step(gpus):
    import standin

    _, ready = prepared(classifier(), mirrored(gpus), (tf.data.Dataset.from_tensor_slices(classes()).batch(8), None))
    ready.feed.advance(1, 1)
    reader, _ = ready.feed.reader(1)
    for index, iterator in enumerate(reader.iterators):
        with tf.device(f"GPU:{index}"):
            x, _ = iterator.get_next()
        assert x.backing_device.endswith(f"GPU:{index}")
        rows = 8 // gpus
        before = standin.traffic()["copies to host"]
        np.testing.assert_array_equal(x, classes()[0][8 + rows * index :][:rows])
        assert standin.traffic()["copies to host"] > before


@pytest.mark.gpus(2)
def test_times_within_a_step_are_sampled_and_still_name_a_slow_input(cli):
    out = cli(
        *custom("busy", "stream"),
        "+data.delay=0.05",
        "train.batch_size=8",
        *XLA,
        *mirrored(2),
        "train.epochs=1",
        "run_dir=run",
    ).out
    assert "input-bound" in out
    assert summary("run")["within_step_ms"].keys() == {"input", "compute/0", "compute/1", "all_reduce"}
    assert min(summary("run")["within_step_ms"].values()) > 0
