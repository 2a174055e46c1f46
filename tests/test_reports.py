"""Explaining, profiling and comparing: each planted cause is named."""

import gzip
import json
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import yaml
from support import *

from trainer.diagnostics import profiles
from trainer.internals import tf_private
from trainer.reports import text


def explained(cli, kind, *more):
    out = cli("explain", *custom("with_layer"), f"+model.kind={kind}", *more, "run_dir=why").out
    return out, json.loads(Path("why/explain.json").read_text())


def test_explain_names_what_each_pass_removed(cli):
    out, report = explained(cli, "Planted", *GRAPH)
    passes = {one["name"]: one for one in report["grappler"]}
    for name, op in (("pruning", "Lgamma"), ("common_subexpressions", "Asinh"), ("constant_folding", "Erf")):
        assert passes[name]["removed"][op] == 1
        assert "planted" in passes[name]["layers"]
        assert op in out
    assert any("BiasAdd" in op for op in passes["remapping"]["added"])
    assert all(report["parts"][part] > 0 for part in ("forward", "gradient", "update"))
    # Each layer's product is made forward and for its kernel, and the second's for its input too.
    assert report["xla"]["flops"] == 2 * 64 * (2 * 6 * 12 + 3 * 12 * 3)
    assert report["xla"]["fusions"] > 0 < report["xla"]["working_bytes"]
    assert "stablehlo.dot" in Path("why/step.stablehlo.mlir").read_text()
    assert "first: units 12" in out


def test_explain_names_what_blocks_xla(cli):
    out, _ = explained(cli, "Stringy", *XLA)
    assert "op AsString in layer stringy. Use compile=graph" in out


def test_explain_names_converted_control_flow_and_passes_that_are_off(cli):
    out, report = explained(cli, "Branch", "compile.grappler.remapping=false")
    assert (report["autograph"], report["control_flow"]) == (["Branch.call"], ["if in branch"])
    assert report["grappler"][-1]["nodes"] is None
    assert "declined: its input is a matrix already" in out


@both_modes
def test_explain_says_applied_only_where_a_rewrite_really_ran(cli, mode):
    cli("explain", *custom("two_poolings"), *mode, "compile.rewrites=[pool_first]", "run_dir=why")
    found = json.loads(Path("why/explain.json").read_text())["rewrites"]
    verdicts = {one["verdict"].split(":")[0]: one["layers"] for one in found if one["rewrite"] == "pool_first"}
    assert verdicts == {"applied": ["after_relu"], "not applied": ["after_tanh"]}


def test_a_changing_shape_is_named(cli):
    out = cli(*custom("busy", "growing"), *XLA, "train.epochs=2").out
    assert out.count("recompiled") == 1
    assert "a batch shaped (7, 6), (7,)" in out


def test_a_slow_input_is_named(cli):
    out = cli(*custom("busy", "stream"), "+data.delay=0.05", *GRAPH, "train.epochs=2", "run_dir=run").out
    assert "input-bound" in out
    assert min(value for _, value in scalars("run")["time/input_wait_ms"]) > 20


def test_a_slow_replica_is_named(capsys):
    class SlowOnLargeInputs(keras.layers.Layer):
        def call(self, x):
            pause = tf.numpy_function(
                lambda top: time.sleep(float(top) / 1000) or np.float32(0), [tf.reduce_max(x)], "float32", False
            )
            return x + tf.reshape(pause, [])

    model = keras.Sequential([keras.Input((1,)), SlowOnLargeInputs(), keras.layers.Dense(1)])
    model.compile("adam", "mae")
    x = column(*[100, 0] * 8)
    fit(model, x, x, batch_size=2, verbose=2, overrides=[*GRAPH, *replicas(2), "run_dir=run"])
    assert "CPU:0 straggles" in capsys.readouterr().out
    logged = scalars("run")
    assert logged["device/CPU:0/compute_ms"][-1][1] >= 100 > logged["device/CPU:1/compute_ms"][-1][1]
    assert "time/all_reduce_ms" in logged


def test_flops_are_three_forward_passes(cli):
    cli("model=convnet", "model.filters=[4]", *GRAPH, "train.steps=6", "run_dir=run")
    logged = scalars("run")
    per_example = logged["throughput/gflops"][-1][1] * 1e9 / logged["throughput/examples_per_second"][-1][1]
    assert per_example == pytest.approx(3 * 2 * (8 * 8 * 4 * 9 + 64 * 10), rel=1e-4)


@pytest.mark.parametrize("mode", [EAGER, GRAPH, reach("block"), [*XLA, *replicas(2)]], ids=str)
def test_a_profile_has_each_device_s_ops(cli, mode):
    out = cli(*mode, "profile.enabled=true", "profile.steps=3", "train.steps=16", "run_dir=run").out
    report = json.loads(Path("run/profile.json").read_text())
    assert (report["steps"], report["silent_devices"]) == (3, [])
    assert "one per call" in out
    for device in summary("run")["devices"]:
        assert any("MatMul" in op for op in report["devices"][device]["ops"])
        assert mode == EAGER or {"head", "(update)"} <= report["devices"][device]["layers"].keys()
    record = json.loads(next(Path("run/checkpoints").glob("*/record.json")).read_text())["record"]
    assert record["timing"]["steps"] == 16 - 3 - 1  # less the profiled steps, and the one that compiled


def test_a_gpu_profile_is_read_by_device():
    space = tf_private.XSpace()
    kernels = {
        0: [("gemm", "model/dense_1/MatMul:MatMul", 6), ("add", "update/adam/Add:AddV2", 2)],
        1: [("gemm", "model/head/MatMul:MatMul", 4)],
    }
    for index, launches in kernels.items():
        plane = space.planes.add(name=f"/device:GPU:{index}")
        plane.stat_metadata[1].id, plane.stat_metadata[1].name = 1, "tf_op"
        stream = plane.lines.add(name="Stream #7(Compute)")
        for number, (kernel, op, ms) in enumerate(launches, 1):
            plane.event_metadata[number].id, plane.event_metadata[number].name = number, kernel
            stream.events.add(metadata_id=number, duration_ps=ms * 10**9).stats.add(metadata_id=1, str_value=op)
    Path("gpu.xplane.pb").write_bytes(space.SerializeToString())
    report = profiles.read(Path("gpu.xplane.pb"), 2, ["GPU:0", "GPU:1", "GPU:2"], {"dense", "head"})
    assert report["devices"] == {
        "GPU:0": {"op_ms": 4, "ops": {"MatMul": 3, "AddV2": 1}, "layers": {"dense": 3, "(update)": 1}},
        "GPU:1": {"op_ms": 2, "ops": {"MatMul": 2}, "layers": {"head": 2}},
    }
    assert "GPU:2 left no events" in list(profiles.describe(report | {"step_ms": 5.0}))[-1]


def write_run(name, step_ms, compile_seconds, config, **more):
    Path(name).mkdir(parents=True)
    figures = {"step_ms": {"median": step_ms, "p95": step_ms}, "compile_seconds": compile_seconds}
    Path(name, "summary.json").write_text(
        json.dumps({"format": 1, "status": "finished", "metrics": {"val_loss": 0.5}, **figures, **more})
    )
    Path(name, "config.yaml").write_text(yaml.safe_dump(config))


def test_compare_shows_what_differs_and_instantiates_nothing(cli):
    model = {"_target_": "os.mkdir", "path": "ran"}
    write_run("all/2-a", 4.0, 1.0, {"model": model, "seed": 0, "note": "[bold]${oc.env:HOME}"}, hardware="x")
    write_run("all/10-b", 1.0, 4.0, {"model": model, "seed": 0, "note": "b"}, hardware="y")
    comparison = json.loads(cli("compare", "all", "--json").out)
    figures = [(run["settings"], run["speedup"], run["break_even_steps"]) for run in comparison["runs"]]
    assert figures == [({"note": "[bold]${oc.env:HOME}"}, 1, None), ({"note": "b"}, 4, 1000)]
    out = cli("compare", "all").out
    assert "[bold]${oc.env:HOME}" in out
    assert "seed" not in out
    assert "not comparable in speed: they differ in hardware" in out
    assert not Path("ran").exists()


def test_compare_names_a_model_in_place_of_the_keys_that_come_with_it(cli):
    convnet, mlp = {"_target_": "nets.convnet", "filters": 8, "dropout": 0.5}, {"_target_": "nets.mlp", "dropout": 0.1}
    for name, model in (("a", convnet), ("b", mlp), ("c", mlp | {"depth": 3})):
        write_run(f"all/{name}", 1.0, 1.0, {"model": model})
    header, _, first, *_ = (line.split() for line in cli("compare", "all").out.splitlines())
    assert [word for word in header if word.startswith("model")] == ["model", "model.dropout", "model.depth"]
    assert "convnet" in first


def test_names_stay_text_in_tensorboard():
    assert not set("<>|*[") & set(text.escaped("<b>a|*[x](y)"))


def test_doctor(process):
    result = process("doctor")
    out = result.out
    assert "cuInit" in result.err  # why CUDA did not load, which a training run hides
    assert out.count(" ok ") == 6
    assert "the sum over CPU:0, CPU:1 is right" in out


def test_tensorboard_serves_a_sweep(process):
    process("-m", "compile=graph,xla", "profile.enabled=true", "train.epochs=2", "run_dir=sweep")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--logdir", "sweep", "--host", "127.0.0.1", "--port", str(port), "--load_fast", "false"]
    server = subprocess.Popen([sys.executable, "-m", "tensorboard.main", *options], stderr=subprocess.DEVNULL)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path, **query):
        with opener.open(
            f"http://127.0.0.1:{port}/data/plugin/{path}?{urllib.parse.urlencode(query)}", timeout=60
        ) as reply:
            return (gzip.decompress if reply.headers.get("Content-Encoding") == "gzip" else bytes)(reply.read())

    try:
        for _ in range(120):
            try:
                runs = sorted(run for run, tags in json.loads(get("scalars/tags")).items() if "time/step_ms" in tags)
            except OSError:
                runs = []
            if len(runs) == 2:
                break
            time.sleep(0.5)
        assert runs == ["0-compile=graph", "1-compile=xla"]
        request = {"allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS"], "sliceSize": 10}
        groups = json.loads(get("hparams/session_groups", request=json.dumps(request)))["sessionGroups"]
        assert [group["hparams"]["mode"] for group in groups] == ["graph", "XLA step"]
        assert groups[0]["hparams"].keys() == groups[1]["hparams"].keys()
        assert all("type" in column for column in json.loads(get("hparams/experiment", request="{}"))["hparamInfos"])
        assert all(len(group["metricValues"]) == 5 for group in groups)
        assert json.loads(get("custom_scalars/layout"))["category"][0]["title"] == "Timing"
        profiled = json.loads(get("profile/runs"))
        for run in runs:
            assert json.loads(get("scalars/scalars", run=run, tag="time/step_ms"))[-1][2] > 0
            assert b"mlp/head" in get("graphs/graph", run=run)
            [profile] = [name for name in profiled if name.startswith(run)]
            overview = json.loads(get("profile/data", run=profile, tag="overview_page", host="ALL_HOSTS"))
            assert float(overview[1]["p"]["steptime_ms_average"]) > 0
            assert len(overview[1]["rows"]) == 8  # xprof leaves out the first and the last
    finally:
        server.kill()
        server.wait()
