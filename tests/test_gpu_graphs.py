"""What the stand-in GPU cannot show, since it has no XLA, NCCL or TPU, checked in the traced graph."""

import pytest
import tensorflow as tf
from keras import layers
from support import *

from trainer.compilation.plan import Plan
from trainer.devices import Devices, hardware, setup
from trainer.feeds import resident


def traced(model, plan, overrides=(), data=None):
    _, ready = prepared(model, overrides, data)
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


def test_gradients_cross_devices_once_per_update_without_a_timeout():
    overrides = [*replicas(2), "distribute.all_reduce=ring", "train.accumulation_steps=4"]
    _, function = traced(classifier(layers.BatchNormalization()), Plan(xla_reach="step"), overrides)
    collectives = [node for node in every_node(function) if node.op.startswith("CollectiveReduce")]
    assert len(collectives) == 2  # one for each replica
    assert all(node.attr["timeout_seconds"].f == 0 and "cond" in node.name for node in collectives)


def test_an_embedding_s_slices_reach_the_all_reduce_with_a_shape_that_a_tpu_can_make_dense(monkeypatch):
    shapes, all_reduce = [], Devices.all_reduce

    def noting(devices, parts):
        shapes.extend(tf.convert_to_tensor(one).shape for part in parts for one in getattr(part, "slices", []))
        return all_reduce(devices, parts)

    monkeypatch.setattr(Devices, "all_reduce", noting)
    model = classifier(layers.Activation("sigmoid"), layers.Embedding(7, 4), layers.Flatten())
    traced(model, Plan(xla_reach="step"), [*replicas(2), "train.accumulation_steps=2"])
    assert shapes == [(7, 4)] * 2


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


def test_a_block_is_one_xla_program_wherever_it_starts_and_however_long_it_is():
    _, ready = prepared(classifier(), data=classes())
    function = ready.session.program(Plan(xla_reach="block"), ready.feed).over_arrays.function

    def hlo(count):
        return function.experimental_get_compiler_ir(ready.feed.reader(count)[0], tf.constant(count, tf.int64))("hlo")

    first = hlo(1)
    ready.feed.advance(2, 2)
    assert hlo(3) == first


@pytest.mark.parametrize("kind", ["uint8", "int16", "uint32"])
def test_xla_can_unpack_the_words_that_a_gpu_keeps_small_integers_in(kind):
    x, like = np.arange(35, dtype=kind).reshape(7, 5), tf.TensorSpec([2, 5], kind)
    # With no GPU here, the words stay on the CPU.
    unpack = tf.function(lambda words, rows: resident.gather(words, rows, like, "GPU:0"), jit_compile=True)
    words = resident.store(tf.constant(x), "GPU:0")
    assert words.dtype == tf.int64
    np.testing.assert_array_equal(unpack(words, tf.constant([6, 1], tf.int64)), x[[6, 1]])
