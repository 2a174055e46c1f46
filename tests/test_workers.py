"""Real worker processes, on loopback."""

import json
import os
import re
import shutil
import signal
import socket
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from support import *

from trainer.devices import cluster, watchdog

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


def test_two_workers_on_kernels_get_the_single_process_weights(process, cli):
    common = [*custom("tokens", "token_arrays"), *GRAPH, "train.batch_size=16", "train.epochs=2"]
    process(*common, *TWO, "compile.kernels=true", "run_dir=two")
    cli(*common, "run_dir=one")
    np.testing.assert_allclose(saved_weights("two"), saved_weights("one"), atol=1e-5)
    assert "convolution" in summary("two")["effective"]["kernels"]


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


def test_a_worker_whose_port_outlives_its_connections_is_named(monkeypatch):
    devices = SimpleNamespace(workers=2, collectives=tf.zeros(2), strategy=SimpleNamespace(cluster_resolver=None))
    with socket.create_server(("127.0.0.1", 0)) as port:
        peer = cluster.Peer(0, "worker", 0, f"127.0.0.1:{port.getsockname()[1]}")
        monkeypatch.setattr(cluster, "peers", lambda _: [peer])
        monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: port.close()))
        error = tf.errors.UnavailableError(None, None, "Stream removed")
        assert "Lost worker 0" in watchdog.Watchdog(devices, 60, print).explain(error)


@pytest.mark.parametrize(("workers", "victim"), [(2, 0), (3, 1)])
def test_a_worker_that_hangs_is_named_and_no_other(process, workers, victim):
    hang = f"callbacks=[{{_target_:user_project.Hang,worker:{victim}}}]"
    cluster = ["distribute=multi_worker", f"distribute.local_workers={workers}", "distribute.timeout_seconds=4"]
    result = process(*custom("busy"), *GRAPH, *cluster, hang, "run_dir=run", status=1)
    assert re.search(rf"Timed out after 20 s waiting for worker {victim} \(127.0.0.1:\d+\)\. ", result.err)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_frozen_worker_is_named_and_ended(process, victim):
    frozen = at_epoch(1, signal_name="SIGSTOP", worker=victim)
    result = process(*custom("busy"), *GRAPH, *TWO, frozen, status=None)
    assert result.status != 0
    assert f"error: Lost worker {victim} (127.0.0.1:" in result.err


def test_workers_leave_no_thread_behind(process):
    counting = "callbacks=[{_target_:user_project.Threads}]"
    process(*custom("busy"), "+data.rows=750", *GRAPH, *TWO, "train.batch_size=2", "train.epochs=6", counting)
    counts = [list(map(int, file.read_text().split())) for file in Path().glob("threads-*")]
    assert len(counts) == 2
    assert all(own[-1] <= own[0] + SPARE_THREADS for own in counts)


def test_two_workers_each_decode_half_of_the_images_and_get_one_process_s_weights(process, cli):
    random = np.random.default_rng(0)
    for number in range(42):
        picture = tf.io.encode_png(random.integers(256, size=(9, 9, 3), dtype="uint8"))
        tf.io.write_file(f"pictures/{'ab'[number % 2]}/{number}.png", picture)
    Path("site").mkdir()
    shutil.copy(REPOSITORY / "tests/noting_reads.py", "site/sitecustomize.py")
    # 33 to train on, so one worker has no share of the last batch.
    common = ["data=images", "data.path=pictures", "data.size=[8,8]", "data.augment=true", "train.batch_size=8"]
    common += [*GRAPH, "optimizer=sgd", "train.epochs=10"]
    process(*common, *TWO, "run_dir=two", env=os.environ | {"PYTHONPATH": "site"})
    cli(*common, "run_dir=one")
    np.testing.assert_allclose(saved_weights("two"), saved_weights("one"), atol=1e-5)
    assert summary("two")["metrics"] == pytest.approx(summary("one")["metrics"], rel=1e-4)
    assert summary("two")["effective"]["batch_size"] == 8
    reads = [len(file.read_text().split()) for file in Path().glob("reads-*")]
    # Each file is read once to check it, and once an epoch.
    assert reads == [pytest.approx(42 * 11 / 2, rel=0.12)] * 2
    cli("resume", "two", "distribute=single", "distribute.local_workers=null", "train.epochs=11")


@pytest.mark.parametrize(("form", "mode"), [("counted", XLA), ("uncounted", GRAPH), ("empty", EAGER)], ids=str)
def test_a_data_function_may_shard_for_itself_unevenly(process, cli, form, mode):
    common = [
        *SHARING,
        f"+data.form={form}",
        *mode,
        "train.batch_size=8",
        "train.epochs=3",
    ]
    process(*common, *TWO, "train.steps=8", "run_dir=two")
    process("resume", "two", "train.epochs=3")
    cli(*common, "run_dir=one")
    assert summary("two")["steps"] == 18
    np.testing.assert_allclose(saved_weights("two"), saved_weights("one"), atol=1e-5)
    names = ["loss"] if form == "empty" else ["loss", "val_loss"]
    assert [summary("two")["metrics"][name] for name in names] == pytest.approx(
        [summary("one")["metrics"][name] for name in names], rel=1e-4
    )


def test_shares_of_arrays_are_described_as_the_whole(process, cli):
    common = ["data=custom", "data._target_=user_project.share", "+data.form=arrays", *GRAPH, "train.batch_size=48"]
    process(*common, *TWO, "run_dir=two")
    cli(*common, "run_dir=one")
    described, expected = (json.loads(Path(run, "data.json").read_text()) for run in ("two", "one"))
    assert described["class_names"] == expected["class_names"] == ["a", "b", "c"]
    assert described["variance"] == pytest.approx(expected["variance"])
    np.testing.assert_allclose(saved_weights("two"), saved_weights("one"), atol=1e-4)


def test_a_worker_that_never_arrives_is_named(process):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        addresses = [f"127.0.0.1:{one.getsockname()[1]}" for one in (first, second)]
    described = json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": 0}})
    result = process(
        "distribute=multi_worker", "distribute.timeout_seconds=2", env=os.environ | {"TF_CONFIG": described}, status=1
    )
    assert f"worker 1 ({addresses[1]}) did not arrive within 2 s" in result.err


@pytest.mark.parametrize(("overrides", "port"), [([], 8888), (["distribute.port=23456"], 23456)])
def test_a_slurm_step_gives_the_cluster(monkeypatch, overrides, port):
    step = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_PROCID": "1",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_TASKS_PER_NODE": "2",
    }
    for name, value in step.items():
        monkeypatch.setenv(name, value)
    found = cluster.resolver(compose(overrides).distribute)
    assert (found.cluster_spec().as_dict(), cluster.rank(found)) == (
        {"worker": [f"localhost:{port}", f"localhost:{port + 1}"]},
        1,
    )


def test_a_malformed_tf_config(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": ["127.0.0.1:1"]}, "task": {"type": "worker", "index": 3}}')
    with pytest.raises(trainer.BadInput, match="TF_CONFIG must be JSON like"):
        cluster.resolver(compose([]).distribute)
