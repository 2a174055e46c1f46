"""The plans that a stand-in GPU gets, and cuDNN."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from standin_cudnn import Cudnn
from support import *
from test_tuning import stop_after

pytestmark = pytest.mark.gpus(1)
TOKENS = np.array([[1, 2, 3, 0], [3, 1, 0, 0], [2, 2, 1, 3], [1, 0, 0, 0]] * 8)


@pytest.fixture
def cudnn(monkeypatch):
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", stand_in := Cudnn())
    return stand_in


def reader(**options):
    stack = [layers.Embedding(4, 3, mask_zero=True), layers.LSTM(3, name="reading", **options), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *stack])
    model.compile("sgd", "mse", jit_compile=False)
    return model


def test_xla_keeps_cudnn_outside_and_gives_the_generic_loop_s_weights(cudnn):
    expected, y = seeded(lambda: reader(use_cudnn=False)), np.arange(32.0) % 3
    expected.fit(TOKENS, y, batch_size=8, shuffle=False, verbose=0)
    for overrides, ran in ((XLA, ("update", True)), (GRAPH, (None, True)), (reach("step"), ("step", False))):
        model, cudnn.traced, run = seeded(reader), 0, f"run-{ran[0]}"
        fit(model, TOKENS, y, batch_size=8, overrides=[*overrides, f"run_dir={run}"])
        effective = summary(run)["effective"]
        assert (effective["xla_reach"], effective["cudnn_rnn"], bool(cudnn.traced)) == (*ran, ran[1])
        assert_same_weights(model, expected)


def test_the_generic_loop_wins_only_if_it_measures_faster(cudnn, clock):
    data = (TOKENS, np.arange(32.0))
    assert tuned(reader(), XLA, data, 9).leader.plan.xla_reach == "step"
    clock.ms["update"] = 30.0
    assert tuned(reader(), [*XLA, "compile.cache_dir=other"], data, 9).leader.plan.xla_reach == "update"
    assert tuned(reader(activation="relu"), XLA, data, 1).how == "pinned"


def test_a_gpu_without_cudnn_says_so(capsys):
    fit(reader(), TOKENS, np.arange(32.0), verbose=2, overrides=[*GRAPH, "run_dir=run"])
    assert "cuDNN does not run on this GPU" in capsys.readouterr().out
    assert not summary("run")["effective"]["cudnn_rnn"]


def test_masks_that_cudnn_cannot_take_are_refused_before_training(cudnn, cli):
    for row, cause in (([0, 0, 0, 0], "an empty sequence"), ([0, 0, 1, 2], "padding before its end")):
        bad, y = np.concatenate([TOKENS] * 20 + [[row]]), np.zeros(641)
        for data in ({"x": bad, "y": y}, {"x": TOKENS, "y": y[:32], "validation_data": (bad, y)}):
            model = reader()
            with pytest.raises(trainer.BadInput, match=f"{cause}, which reaches reading.*use_cudnn=False"):
                fit(model, **data, batch_size=8)
            assert int(model.optimizer.iterations) == 0
    # Where the plan is open, it does without cuDNN.
    fit(reader(), bad, y, overrides=[*XLA, "run_dir=run"])
    assert summary("run")["effective"]["xla_reach"] == "step"
    with pytest.raises(trainer.BadInput, match="cuDNN cannot take: empty"):
        fit(reader(), tf.data.Dataset.from_tensor_slices((bad, y)).batch(64))
    command = ["model=lstm", "data=custom", "data._target_=user_project.sentences", "+data.empty=true", *GRAPH]
    assert "an empty sequence" in cli(*command, status=2).err


def test_a_guess_has_no_rewrites_and_a_measured_one_is_checked(clock):
    def make():
        return classifier(layers.LayerNormalization())

    found = tuned(make(), ["deterministic=true"], **stop_after(1))
    assert (found.how, found.leader.plan.rewrites) == ("guessed", ())
    clock.by_plan = lambda plan: 0.5 if plan.rewrites else 1
    leader = tuned(make()).leader
    assert (leader.plan.rewrites, leader.deviation) == (("fused_layer_norm",), pytest.approx(0, abs=1e-4))


def test_the_guess_goes_by_a_gpu_s_costs():
    def guess(epochs):
        model = classifier(layers.Dense(2048), layers.Dense(2048))
        config, ready = prepared(model, epochs=epochs)
        return ready.plans(config.compile).guess().xla_reach

    # At a CPU's speed these products would pay for XLA within 2,000 steps.
    assert (guess(500), guess(5000)) == (None, "step")
