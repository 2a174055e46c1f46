"""`trainer doctor --full`, on one model: the others take minutes, and the same code."""

import pytest
import tensorflow as tf
from support import *

from trainer.diagnostics import plan_matrix
from trainer.engine.update import Update


@pytest.fixture
def one_model(monkeypatch):
    monkeypatch.setattr(plan_matrix, "MODELS", {"lstm": (plan_matrix.TOKENS, ["model.units=4"])})


def table_rows(out):
    return [line for line in out.splitlines() if line.startswith("lstm ")]


@pytest.mark.gpus(2)
def test_every_plan_and_precision_on_one_gpu_and_on_all(cli, one_model):
    # The stand-in has no NCCL, and leaves no profile.
    out = cli("doctor", "--full", status=1).out
    rows = table_rows(out)
    assert [sum(f"{count} x GPU" in row for row in rows) for count in (1, 2)] == [7, 6]
    assert all(row.count(" ms") == 3 and row.count(" ok") == 3 * ("Model.fit" not in row) for row in rows), out
    assert "joined by distribute.all_reduce=one_device" in out


def test_a_plan_that_gives_other_weights_fails_on_a_cpu_too(cli, one_model, monkeypatch):
    apply = Update._apply

    def wrong_in_a_graph(update, gradients):
        apply(update, [tf.math.scalar_mul(1.0 if tf.executing_eagerly() else 2.0, one) for one in gradients])

    monkeypatch.setattr(Update, "_apply", wrong_in_a_graph)
    monkeypatch.setattr(plan_matrix, "PLANS", {name: plan_matrix.PLANS[name] for name in ("eager", "graph")})
    monkeypatch.setattr(plan_matrix, "precisions", lambda kind: ["float32"])
    out = cli("doctor", "--full", status=1).out
    assert [row.split()[-1] for row in table_rows(out)] == ["ms", "ok", "FAILED"] * 2
    assert "lstm, 1 x CPU, graph, float32: Its weights differ from the CPU's by 1.0e+00." in out


def test_it_takes_no_other_override(cli):
    assert "Drop model=lstm" in cli("doctor", "--full", "model=lstm", status=2).err
