"""What we need of TensorFlow that it does not make public."""

import functools
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.operators import control_flow as autograph_operators
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.data.ops import multi_device_iterator_ops
from tensorflow.python.eager import context, record
from tensorflow.python.framework import config as tf_config
from tensorflow.python.framework import func_graph, ops, tensor_util
from tensorflow.python.grappler import tf_optimizer
from tensorflow.python.ops import gen_logging_ops, gen_stateless_random_ops_v2, handle_data_util
from tensorflow.python.profiler import trace
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from trainer.aliases import Nest
from trainer.internals.patching import patched

determinism_enabled = tf_config.is_op_determinism_enabled
disable_determinism = tf_config.disable_op_determinism
tape_is_recording = record.could_possibly_record
is_profiling = trace.enabled
XSpace = xplane_pb2.XSpace
HloProto = hlo_pb2.HloProto
optimize_graph = tf_optimizer.OptimizeGraph
stateless_random_ops = gen_stateless_random_ops_v2  # every seeded draw of `tf.random` and Keras ends in one of these


def outside_strategy_scope() -> AbstractContextManager:
    """Leave the caller's `strategy.scope()` for a while; TensorFlow has no public way out of one."""
    graph = tf.compat.v1.get_default_graph()
    # Each thread's stacks are made when they are first read.
    _ = graph._distribution_strategy_stack, graph._variable_creator_stack
    return patched(graph._thread_local, _distribution_strategy_stack=[], _variable_creator_stack=[])


def own_collective_group(number: int) -> AbstractContextManager:
    """Every MirroredStrategy would use the same group key, which TensorFlow ties to the first one's devices."""
    return mock.patch.object(tf.distribute.MirroredStrategy, "_collective_key_base", 1000 * number)


def graph_of(function: Callable, *specs: Nest) -> tf.Graph:
    """One trace, to look at. A `tf.function` would trace twice if variables are made, and keep their initialisers."""
    return func_graph.func_graph_from_py_func("probe", function, specs, {}, add_control_dependencies=False)


def folded(tensor: tf.Tensor) -> object:
    """Its value, if constants and static shapes decide it. `tf.get_static_value` knows only a few ops."""
    value = tensor_util.try_evaluate_constant(tensor)
    return None if value is None else value.tolist()


def called_graphs(op: tf.Operation) -> list[tf.Graph]:
    """The branches, loop bodies or functions that an op runs."""
    names = [one.name for attribute in op.node_def.attr.values() for one in (attribute.func, *attribute.list.func)]
    graphs = [op.graph]
    while outer := getattr(graphs[-1], "outer_graph", None):
        graphs.append(outer)
    functions = [next(filter(None, (graph._get_function(name) for graph in graphs)), None) for name in names if name]
    return [function.graph for function in functions if function]


def variable_shape(handle: tf.Tensor) -> tf.TensorShape:
    described = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return tf.TensorShape(described[0].shape if described else None)


def without_eager_prints() -> AbstractContextManager:
    """A function that is traced meanwhile keeps its `tf.print`."""
    original = gen_logging_ops.print_v2

    def print_v2(*arguments: object, **named: object) -> object:
        return None if tf.executing_eagerly() else original(*arguments, **named)

    return patched(gen_logging_ops, print_v2=print_v2)


def dataset_parts(dataset: tf.data.Dataset) -> tuple[dict[str, Any], list[tf.Graph], list[tf.data.Dataset]]:
    """One stage of a pipeline: its arguments by name, the functions that it applies, and the stages that it reads."""
    arguments = {name.lstrip("_"): value for name, value in vars(dataset).items()}
    return arguments, [one.function.graph for one in dataset._functions()], list(dataset._inputs())


def autograph_loops(while_loop: Callable) -> AbstractContextManager:
    """Have AutoGraph build its loops with this function."""
    return patched(autograph_operators, while_loop=types.SimpleNamespace(while_loop=while_loop))


def custom_gradient(function: Callable) -> Callable:
    """`tf.custom_gradient`, whose registry would keep every graph alive. Here the op owns its gradient function."""

    def differentiable(*inputs: tf.Tensor) -> Nest:
        outputs = tf.custom_gradient(function)(*inputs)
        if tf.is_symbolic_tensor(first := tf.nest.flatten(outputs)[0]):
            entry = ops._gradient_registry._registry[first.op.get_attr("_gradient_op_type").decode()]
            first.op.owned_gradient = entry["type"]
            owned: Any = weakref.ref(entry["type"])
            entry["type"] = lambda *arguments: owned()(*arguments)
        return outputs

    return differentiable


def reroute(op: tf.Operation, place: int, tensor: tf.Tensor) -> None:
    """Makes `tensor` that input of the op."""
    op._update_input(place, tensor)


def xla_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """XLA computes `tensor` as written, and does not fold it into what reads it."""
    return xla_barriers([tensor])[0]


def xla_barriers(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """None of them is read before all are computed."""
    return tensors if tf.executing_eagerly() else list(gen_xla_ops.xla_optimization_barrier(tensors))


def tensorflow_started() -> bool:
    return context.context()._context_handle is not None


def device_memory(device: str) -> int:
    """Bytes that TensorFlow may use on a device. `list_local_devices` would make every GPU anew, visible or not."""
    wanted = tf.DeviceSpec.from_string(device)
    name = f"/device:{wanted.device_type}:{wanted.device_index}"
    context.ensure_initialized()
    listed = pywrap_tfe.TFE_ContextListDevices(context.context()._handle)
    try:
        names = [pywrap_tfe.TF_DeviceListName(listed, index) for index in range(pywrap_tfe.TF_DeviceListCount(listed))]
        index = next(index for index, one in enumerate(names) if one.endswith(name))
        return pywrap_tf_session.TF_DeviceListMemoryBytes(listed, index)
    finally:
        pywrap_tfe.TF_DeleteDeviceList(listed)


def dealt(dataset: tf.data.Dataset, hands: int) -> tuple[object, list[tf.data.Iterator]]:
    """A dealer, and iterators on the host that get the dataset's elements in turn for as long as the dealer lives."""
    dealer = multi_device_iterator_ops.OwnedMultiDeviceIterator(dataset, ["CPU:0"] * hands, prefetch_buffer_size=0)
    return dealer, dealer._device_iterators


def abort_collectives(message: str) -> None:
    """Every collective of this process fails, also one that is waiting."""
    context.context().abort_collective_ops(tf.errors.DEADLINE_EXCEEDED, message)


def publish(key: str) -> bool:
    """Into the store that the chief keeps for all workers."""
    context.context().set_config_key_value(key, "yes")
    return True


def is_published(key: str) -> bool:
    """Raises an `OpError` if it is not."""
    return bool(context.context().get_config_key_value(key, timeout_in_ms=500))


def session_config(passes: dict[str, bool]) -> tf.compat.v1.ConfigProto:
    """The `ConfigProto` that functions are optimised under, with these Grappler passes switched."""
    config = context.context().config
    options = config.graph_options.rewrite_options
    for name, enabled in passes.items():
        if name == "pruning":
            options.disable_model_pruning = not enabled
        else:
            field = "common_subgraph_elimination" if name == "common_subexpressions" else name
            setattr(options, field, options.ON if enabled else options.OFF)
    return config


def _call_options(config: tf.compat.v1.ConfigProto) -> context.FunctionCallOptions:
    config.allow_soft_placement = tf.config.get_soft_device_placement()
    return context.FunctionCallOptions(config.experimental.executor_type or None, config)


@contextmanager
def _calling_with(options: context.FunctionCallOptions) -> Iterator[None]:
    context.context().function_call_options = options
    try:
        yield
    finally:
        context.context().function_call_options = None


def grappler_passes(passes: dict[str, bool]) -> AbstractContextManager:
    """`tf.config.optimizer` has no switch for common subexpressions, and cannot put a switch back to unset."""
    return _calling_with(_call_options(session_config(passes)))


@functools.cache
def _on_one_thread() -> context.FunctionCallOptions:
    config = context.context().config
    config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"
    return _call_options(config)


def single_threaded_executor() -> AbstractContextManager:
    """`tf.experimental.function_executor_type` fails on a function with a loop, unless it is traced inside too."""
    return _calling_with(_on_one_thread())


def step_marker(step: int) -> AbstractContextManager:
    """The profiler takes what runs inside for one step."""
    return tf.profiler.experimental.Trace("train", step_num=step, _r=1)
