"""What matters only on a GPU, checked without one: in the traced graph, or with the hardware's answers replaced."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.src.backend.tensorflow import rnn as keras_rnn
from support import *

from trainer import private
from trainer.compilation.plan import Plan
from trainer.config.loading import compose
from trainer.config.schema import Distribute
from trainer.devices import Devices, hardware, setup
from trainer.engine import feed as feeds
from trainer.engine.inputs import feed_for
from trainer.engine.loop import Schedule
from trainer.engine.stream import StreamFeed
from trainer.job import Job, prepare


def traced(model, plan, overrides=(), data=None):
    config, (x, y) = compose(list(overrides), "fit"), data or classes()
    ready = prepare(
        config, Job(model, {"x": x, "y": y, "batch_size": 8}, None, Schedule(1)), setup.select(config.distribute)
    )
    program = ready.session.program(plan, ready.feed)
    return program, program.over_arrays.trace(ready.feed.reader(1)[0], tf.constant(1, tf.int64))


def every_node(function):
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


@pytest.mark.parametrize(("reach", "count"), [("block", 1), ("step", 2), ("update", 2)])
def test_xla_reads_one_replica_s_variables_and_none_that_is_int32(reach, count):
    model = classifier(layers.BatchNormalization(), layers.Dropout(0.1))
    plan = Plan(xla_reach=reach, precision="mixed_float16")
    program, outer = traced(model, plan, [*replicas(count), f"train.accumulation_steps={count}"])
    regions = (
        [outer]
        if reach == "block"
        else [
            concrete
            for region in (*program.step._run_part, *program.step._run_finish)
            if hasattr(region, "get_concrete_function")
            for concrete in region._list_all_concrete_functions()
        ]
    )
    assert len(regions) == {"block": 1, "step": 4, "update": 2}[reach]
    for region in regions:
        assert tf.int32 not in {variable.dtype for variable in region.variables}
        assert len({variable.device for variable in region.variables}) == 1
        assert not any("Collective" in node.op or "Nccl" in node.op for node in every_node(region))


def test_gradients_cross_devices_once_per_update_with_a_timeout():
    overrides = [*replicas(2), "distribute.all_reduce=ring", "train.accumulation_steps=4"]
    _, function = traced(classifier(layers.BatchNormalization()), Plan(xla_reach="step"), overrides)
    collectives = [node for node in every_node(function) if node.op.startswith("CollectiveReduce")]
    assert len(collectives) == 2  # one for each replica
    assert all(node.attr["timeout_seconds"].f > 0 and "cond" in node.name for node in collectives)


@pytest.mark.parametrize(("reach", "cudnn"), [(None, True), ("update", True), ("step", False), ("block", False)])
def test_cudnn_stays_outside_xla(monkeypatch, reach, cudnn):
    model = keras.Sequential([keras.Input((3, 2)), layers.Bidirectional(layers.LSTM(2)), layers.Dense(1)])
    model.compile("sgd", "mse")
    data = (classes()[0].reshape(-1, 3, 2), classes()[1])
    traced(model, Plan(precision="float32"), data=data)
    monkeypatch.setattr(keras_rnn, "_is_gpu_available", lambda: True)
    _, function = traced(model, Plan(xla_reach=reach), data=data)
    assert any(node.op == "CudnnRNNV3" for node in every_node(function)) == cudnn


@pytest.mark.parametrize(("capability", "policy"), [((7, 5), "mixed_float16"), ((8, 0), "mixed_bfloat16")])
def test_mixed_precision_follows_the_compute_capability(monkeypatch, capability, policy):
    monkeypatch.setattr(
        hardware, "_gpu_details", lambda: [{"compute_capability": (9, 0)}, {"compute_capability": capability}]
    )
    assert hardware.fast_mixed_precision("GPU") == policy


def test_an_unusable_nvidia_gpu_stops_xla_gpu_with_the_remedy(cli, monkeypatch):
    monkeypatch.setattr(hardware, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(setup, "_selected", {})
    assert "cuda extra" in cli("+experiment=xla_gpu", status=2).err
    assert "cannot use" in cli("train.steps=1").out


def test_idle_gpus_are_named_with_the_override_that_uses_them(monkeypatch):
    monkeypatch.setattr(setup, "_selected", {})
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [0, 1, 2])
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: [0, 1, 2])
    devices = setup.select(Distribute())
    assert (devices.labels, devices.notes) == (["GPU:0"], ["2 more GPUs sit idle; distribute=mirrored uses them."])


@pytest.mark.parametrize(("memory", "kind"), [(20_000, feeds.ArrayFeed), (10_000, StreamFeed)])
def test_arrays_are_resident_below_a_tenth_of_memory_and_train_alike(monkeypatch, memory, kind):
    x, y = classes()  # 1,280 bytes
    ours, expected = seeded(classifier), seeded(classifier)
    arguments = {"batch_size": 16, "epochs": 2, "shuffle": True, "overrides": [*XLA, "seed=1"]}
    fit(expected, x, y.astype("int32"), **arguments)
    monkeypatch.setattr(private, "device_memory", lambda device: memory)
    monkeypatch.setattr(Devices, "kind", property(lambda self: "GPU" if "feed.py" in _caller() else "CPU"))
    feed = feed_for(Devices(["CPU:0"]), x, 1, y=y.astype("int32"))
    assert type(feed) is kind
    if kind is feeds.ArrayFeed:
        assert tf.int32 not in {leaf.dtype for leaf in tf.nest.flatten(feed.reader(1)[0][:3])}
    fit(ours, x, y.astype("int32"), **arguments)
    np.testing.assert_allclose(ours.get_weights()[0], expected.get_weights()[0], atol=1e-6)


def _caller():
    import inspect

    return inspect.currentframe().f_back.f_back.f_code.co_filename


def test_a_block_is_one_xla_program_wherever_it_starts_and_however_long_it_is():
    config, (x, y) = compose([], "fit"), classes()
    job = Job(classifier(), {"x": x, "y": y, "batch_size": 8}, None, Schedule(1))
    ready = prepare(config, job, setup.select(config.distribute))
    function = ready.session.program(Plan(xla_reach="block"), ready.feed).over_arrays.function

    def hlo(count):
        return function.experimental_get_compiler_ir(ready.feed.reader(count)[0], tf.constant(count, tf.int64))("hlo")

    first = hlo(1)
    ready.feed.advance(2, 2)
    assert hlo(3) == first
