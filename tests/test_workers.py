"""Real worker processes, on loopback."""

import json
import os
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
from support import *

from trainer.devices import cluster

TWO = ["distribute=multi_worker", "distribute.local_workers=2"]


def test_two_workers_under_xla_get_the_single_process_weights(process, cli):
    # 65 rows in batches of 16 leave one worker without a share of the last batch.
    common = [
        *custom("tokens", "token_arrays"),
        *XLA,
        "train.batch_size=16",
        "train.epochs=4",
        "optimizer.global_clipnorm=0.1",
    ]
    result = process(*common, *TWO, "profile.enabled=true", "profile.steps=2", "run_dir=two")
    cli(*common, "run_dir=one")
    np.testing.assert_allclose(saved_weights("two"), saved_weights("one"), atol=1e-5)
    assert summary("two")["metrics"] == pytest.approx(summary("one")["metrics"], rel=1e-4)
    assert summary("two")["devices"] == ["worker0/CPU:0", "worker1/CPU:0"]
    assert result.out.count("finished") == 1
    assert len(list(Path("two").glob("events.*"))) == 1
    assert len(list(Path("two").rglob("*.xplane.pb"))) == 2


def test_a_signal_to_one_worker_stops_both_at_one_step(process, cli):
    common = [
        *custom("own_layer", "stream"),
        "train.epochs=3",
        "train.accumulation_steps=2",
        at_epoch(1, signal_name="SIGTERM", worker=1),
    ]
    process(*common, *TWO, "run_dir=run", status=128 + signal.SIGTERM)
    assert summary("run")["status"] == "interrupted"
    process("resume", "run")
    cli(*common[:-1], "run_dir=one")
    assert summary("run")["metrics"] == pytest.approx(summary("one")["metrics"], rel=1e-4)


@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_worker_dies_the_other_names_it_and_exits(process, victim):
    result = process(
        *custom("busy"), *GRAPH, *TWO, at_epoch(1, signal_name="SIGKILL", worker=victim), "run_dir=run", status=None
    )
    assert result.status != 0
    assert f"worker {victim} (127.0.0.1:" in result.err
    assert summary("run")["status"] == ("failed" if victim else "running")


def test_a_worker_that_never_arrives_is_named(process):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        addresses = [f"127.0.0.1:{one.getsockname()[1]}" for one in (first, second)]
    described = json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": 0}})
    result = process(
        "distribute=multi_worker", "distribute.timeout_seconds=2", env=os.environ | {"TF_CONFIG": described}, status=1
    )
    assert f"worker 1 ({addresses[1]}) did not arrive within 2 s" in result.err


def test_a_slurm_step_gives_the_cluster(monkeypatch):
    step = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_PROCID": "1",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_TASKS_PER_NODE": "2",
    }
    for name, value in step.items():
        monkeypatch.setenv(name, value)
    found = cluster.resolver()
    assert (found.cluster_spec().as_dict(), cluster.rank(found)) == (
        {"worker": ["localhost:8888", "localhost:8889"]},
        1,
    )


def test_a_malformed_tf_config(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": ["127.0.0.1:1"]}, "task": {"type": "worker", "index": 3}}')
    with pytest.raises(trainer.BadInput, match="TF_CONFIG must be JSON like"):
        cluster.resolver()
