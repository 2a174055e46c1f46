"""Each `compile.grappler` switch changes the graph that runs, in the way that its pass should."""

import itertools
import re
from collections import Counter
from dataclasses import fields

import keras
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python.eager import context
from tensorflow.python.grappler import cluster

from trainer.compilation.compiler import Compiler
from trainer.compilation.plan import Plan
from trainer.config.schema import Grappler
from trainer.internals import tf_private

INSTANCES = itertools.count(9900)  # of collectives, each of which is tied to one shape


def uninlined(function, **attributes):
    return tf.function(function, experimental_attributes={"_noinline": True, **attributes}, autograph=False)


def specialisable(x, factor):
    return x * factor


def general(x):
    return tf.math.expm1(x)


def preferred(x):
    return tf.math.atan(x)


def planted(x, rows):
    """Something for each pass."""
    convolved = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, x[:3, :3], 1, "SAME"), x[0, 0, 0]))
    folded = x * tf.math.erf(tf.constant(0.5))
    repeated = tf.math.asinh(x) + tf.math.asinh(x)
    simplified = tf.negative(tf.negative(tf.tanh(x)))
    checked = tf.debugging.check_numerics(tf.stop_gradient(x), "planted")
    counted = tf.cast(tf.reduce_prod(tf.shape(tf.where(x > 0))), tf.float32)
    never = tf.cond(tf.constant(True), lambda: tf.math.cosh(x), lambda: tf.math.sinh(x)) * 2
    called = uninlined(specialisable)(x, tf.constant(2.0))
    uninlined(preferred, api_implements="bend", api_preferred_device="CPU").get_concrete_function(x).add_to_graph()
    selected = uninlined(general, api_implements="bend", api_preferred_device="TPU")(x)
    with tf.name_scope("sums"), tf.device("CPU:0"):
        group = {"group_size": 1, "group_key": 9900, "merge_op": "Add", "final_op": "Id", "subdiv_offsets": [0]}
        summed = [
            tf.raw_ops.CollectiveReduce(input=op(x), instance_key=next(INSTANCES), **group) for op in (tf.sin, tf.cos)
        ]
    with tf.control_dependencies([tf.no_op(), tf.identity(tf.identity(x))]):
        small = tf.cast(tf.bitwise.invert(tf.constant([1, 2], tf.int64)) + rows, tf.float32)
    return convolved, folded, repeated, simplified, checked, counted, never, called, selected, summed, small


def optimised_ops(name, enabled):
    """Each op counts by its type, by its type and device, and by the function that it calls."""
    compiler = Compiler(keras.Sequential(), Plan(grappler=((name, enabled),)))
    with context.collect_graphs(optimized=True) as graphs:
        compiler.entry(planted)(tf.ones([4, 4, 4, 4]), tf.constant(1, tf.int64))
    nodes = max(graphs, key=lambda graph: len(graph.node)).node
    called = [
        re.findall(r"(specialisable(?=_\d+$)|general|preferred)", node.attr["f"].func.name)
        for node in nodes
        if "f" in node.attr
    ]
    placed = [f"{node.op} on {node.device[-5:]}" for node in nodes]
    return Counter([*(node.op for node in nodes), *placed, *(word for words in called for word in words)])


# What each pass leaves fewer of.
REMOVES = {
    "constant_folding": "Erf",
    "remapping": "BiasAdd",
    "pruning": "StopGradient",
    "common_subexpressions": "Asinh",
    "arithmetic_optimization": "Neg",
    "dependency_optimization": "Identity",
    "loop_optimization": "Sinh",
    "function_optimization": "specialisable",  # whose call gives way to one with the constant built in
    "shape_optimization": "Prod",
    "debug_stripper": "CheckNumerics",
    "scoped_allocator_optimization": "CollectiveReduce",
    "implementation_selector": "general",
    "pin_to_host_optimization": "AddV2 on GPU:0",
}


def test_no_switch_is_left_out():
    assert {field.name for field in fields(Grappler)} == {*REMOVES, "layout_optimizer"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpus(1)] * ("GPU" in op)) for name, op in REMOVES.items()]
)
def test_a_switch_changes_the_graph_that_runs(name):
    assert optimised_ops(name, True)[REMOVES[name]] < optimised_ops(name, False)[REMOVES[name]]


def test_the_layout_switch_changes_a_graph_for_a_gpu():
    """The pass asks for a GPU's make, which the stand-in cannot tell, so Grappler is given a description of one."""
    gpu = device_properties_pb2.NamedDevice(name="/job:localhost/replica:0/task:0/device:GPU:0")
    gpu.properties.type, gpu.properties.environment["architecture"] = "GPU", "6"
    with tf.Graph().as_default() as graph, tf.device(gpu.name):
        x = tf.compat.v1.placeholder(tf.float32, [4, 4, 4, 4])
        graph.add_to_collection("train_op", tf.identity(tf.nn.conv2d(x, tf.ones([3, 3, 4, 4]), 1, "SAME")).op)
        meta = tf.compat.v1.train.export_meta_graph(graph=graph)

    def layout(enabled):
        config = tf_private.session_config({"layout_optimizer": enabled})
        optimised = tf_private.optimize_graph(config, meta, cluster=cluster.Cluster(devices=[gpu]))
        return [node.attr["data_format"].s for node in optimised.node if node.op == "Conv2D"]

    assert (layout(True), layout(False)) == ([b"NCHW"], [b"NHWC"])
