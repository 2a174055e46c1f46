"""Every use of a private part of Keras or TensorFlow. tests/test_private.py fails when one of them changes."""

import random
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from keras.src import backend
from keras.src.backend.tensorflow import rnn
from keras.src.losses import loss as keras_loss
from keras.src.random import seed_generator
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_slicing
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.operators import control_flow as autograph_operators
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.data.ops import multi_device_iterator_ops
from tensorflow.python.eager import context, record
from tensorflow.python.framework import config as tf_config
from tensorflow.python.framework import op_callbacks, ops
from tensorflow.python.grappler import tf_optimizer
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from trainer.patching import patched

data_adapter = data_adapters.get_data_adapter
split_validation = array_slicing.train_validation_split
determinism_enabled = tf_config.is_op_determinism_enabled
disable_determinism = tf_config.disable_op_determinism
tape_is_recording = record.could_possibly_record
XSpace = xplane_pb2.XSpace
HloProto = hlo_pb2.HloProto
optimize_graph = tf_optimizer.OptimizeGraph


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer in it, however deeply nested."""
    return model._flatten_layers()


def output_layers(model: keras.Model) -> list[keras.Layer]:
    """The layers that make a model's outputs. A subclassed model does not say, so its last layer stands in."""
    outputs = getattr(model, "outputs", None)
    pending = [tensor._keras_history.operation for tensor in outputs] if outputs else model.layers[-1:] or [model]
    found = []
    for layer in pending:
        found += output_layers(layer) if isinstance(layer, keras.Model) and layer is not model else [layer]
    return found


def strategy_of(model: keras.Model) -> Any:
    """The strategy that the model was built under, if any."""
    return model._distribute_strategy


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    return model._compile_config.config


def is_activated(output: Any) -> bool:
    """Whether it is straight out of a softmax or sigmoid."""
    return hasattr(output, "_keras_logits")


ATTENTION_CORE = "_compute_attention"  # the method of MultiHeadAttention between its projections


def with_policy(layer: keras.Layer, policy: str) -> Any:
    return patched(layer, _dtype_policy=keras.DTypePolicy(policy))


def call_model(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def build_symbolically(model: keras.Model, x: Any, training: bool) -> None:
    """Makes the weights that a call on `x` would, without computing anything."""
    backend.compute_output_spec(call_model, model, keras.tree.map_structure(_symbolic, x), training)


def _symbolic(tensor: Any) -> Any:
    return keras.KerasTensor(tensor.shape, tensor.dtype.name) if isinstance(tensor, tf.Tensor) else tensor


def picks_cudnn(layer: keras.layers.LSTM | keras.layers.GRU) -> bool:
    """Keras goes by the layer's options, and by whether the machine has a GPU."""
    cell = layer.cell
    options = (cell.activation, cell.recurrent_activation, layer.unroll, cell.use_bias)
    wanted = layer.use_cudnn in ("auto", True) and not cell.recurrent_dropout
    return wanted and bool(rnn.cudnn_ok(*options, getattr(cell, "reset_after", None)))


def compute_loss(model: keras.Model, x: Any, y: Any, y_pred: Any, weights: Any, training: bool) -> tf.Tensor:
    return model._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=weights, training=training)


def loss_tracker(model: keras.Model) -> keras.Metric:
    """Each `model.compile` makes a new one."""
    return model._loss_tracker


def output_loss_trackers(model: keras.Model) -> list[keras.Metric]:
    return list(model._compile_loss.metrics) if model._compile_loss else []


def losses_of(model: keras.Model) -> list[keras.Loss]:
    """The loss objects that `model.compile` was given or made, once they are built."""
    return [one.loss for one in model._compile_loss._flat_losses or []] if model._compile_loss else []


def restored_epoch(model: keras.Model) -> int | None:
    """Where `keras.callbacks.BackupAndRestore` wants training to go on."""
    return model._initial_epoch


def profiles_batches(callback: keras.callbacks.TensorBoard) -> bool:
    return callback._should_trace


def forget_losses(model: keras.Model) -> None:
    """Drop what `add_loss` collected, which after a trace is tensors of that graph."""
    model._clear_losses()


@contextmanager
def reducing_losses(intercept: Callable[..., tf.Tensor]) -> Iterator[None]:
    """Pass each Keras loss through `intercept(reduced, sample_weight, mask, reduction)`, unscaled by replicas."""
    reduce = keras_loss.reduce_weighted_values

    def reducing(values: Any, sample_weight: Any, mask: Any, reduction: str | None, dtype: Any) -> tf.Tensor:
        reduced = reduce(values, sample_weight, mask, reduction, dtype)
        return intercept(reduced, sample_weight, mask, reduction) if len(values.shape) else reduced

    def same(value: tf.Tensor) -> tf.Tensor:
        return value

    with patched(
        keras_loss,
        reduce_weighted_values=reducing,
        scale_loss_for_distribution=same,
        unscale_loss_for_distribution=same,
    ):
        yield


def masked_weights(sample_weight: Any, mask: Any) -> tf.Tensor:
    return keras_loss.apply_mask(sample_weight, mask, "float32", "sum")


def global_seed_state() -> keras.Variable:
    """What `keras.random` uses when given no seed. Making it must not use up one of Python's random numbers."""
    before = random.getstate()
    state = seed_generator.global_seed_generator().state
    random.setstate(before)
    return state


def is_seed(variable: keras.Variable) -> bool:
    return variable.name == "seed_generator_state"


def batch_counter(optimizer: keras.Optimizer) -> keras.Variable:
    """Under Keras's accumulation this counts batches, where `optimizer.iterations` counts updates."""
    return optimizer._iterations


@contextmanager
def substituted(
    pairs: Iterable[tuple[keras.Variable, tf.Variable]], optimizers: Iterable[keras.Optimizer]
) -> Iterator[None]:
    """Let each Keras variable stand for another TensorFlow variable, and the optimizers for the current strategy."""
    optimizers = list(optimizers)
    key_of = optimizers[0]._var_key if optimizers else id
    with ExitStack() as stack:
        aliases = {}
        for variable, stand_in in pairs:
            aliases[key_of(stand_in)] = key_of(variable)
            stack.enter_context(patched(variable, _value=stand_in))

        def known_key(variable: Any) -> Any:
            return aliases.get(key_of(variable), key_of(variable))

        for optimizer in optimizers:
            strategy = tf.distribute.get_strategy()
            stack.enter_context(patched(optimizer, _var_key=known_key, _distribution_strategy=strategy))
        yield


def outside_strategy_scope() -> Any:
    """Leave the caller's `strategy.scope()` for a while; TensorFlow has no public way out of one."""
    graph = tf.compat.v1.get_default_graph()
    return patched(graph._thread_local, _distribution_strategy_stack=[], _variable_creator_stack=[])


def own_collective_group(number: int) -> Any:
    """Every MirroredStrategy would use the same group key, which TensorFlow ties to the first one's devices."""
    return mock.patch.object(tf.distribute.MirroredStrategy, "_collective_key_base", 1000 * number)


def array_inputs(adapter: Any) -> tuple[Any, int] | None:
    """The checked and packed `(x, y, sample_weight)` of an adapter over arrays, and its batch size."""
    if not isinstance(adapter, data_adapters.ArrayDataAdapter):
        return None
    return array_slicing.convert_to_sliceable(adapter._inputs, "tensorflow"), adapter.batch_size


def start_adapter_at(adapter: Any, epoch: int) -> None:
    """An adapter seeds its shuffle with this count."""
    adapter._epoch = epoch


@contextmanager
def watching_ops(callback: Callable[[str, tuple, dict[str, Any], tuple], None]) -> Iterator[None]:
    """Call `callback(op type, inputs, attributes, outputs)` after each op that runs eagerly."""

    def forward(
        op: str, inputs: tuple, attributes: tuple, outputs: tuple, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None:
            callback(tf.compat.as_str(op), inputs, dict(zip(attributes[::2], attributes[1::2], strict=True)), outputs)

    op_callbacks.add_op_callback(forward)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(forward)


def autograph_loops(while_loop: Callable) -> Any:
    """Have AutoGraph build its loops with this function."""
    return patched(autograph_operators, while_loop=types.SimpleNamespace(while_loop=while_loop))


def custom_gradient(function: Callable) -> Callable:
    """`tf.custom_gradient`, whose registry would keep every graph alive. Here the op owns its gradient function."""

    def differentiable(*inputs: tf.Tensor) -> Any:
        outputs = tf.custom_gradient(function)(*inputs)
        if tf.is_symbolic_tensor(first := tf.nest.flatten(outputs)[0]):
            entry = ops._gradient_registry._registry[first.op.get_attr("_gradient_op_type").decode()]
            first.op.owned_gradient = entry["type"]
            owned: Any = weakref.ref(entry["type"])
            entry["type"] = lambda *arguments: owned()(*arguments)
        return outputs

    return differentiable


def xla_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """XLA computes `tensor` as written, and does not fold it into what reads it."""
    return gen_xla_ops.xla_optimization_barrier([tensor])[0]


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


def dealt(dataset: tf.data.Dataset, hands: int) -> tuple[Any, list[tf.data.Iterator]]:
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


def session_config(passes: dict[str, bool]) -> Any:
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


@contextmanager
def grappler_passes(passes: dict[str, bool]) -> Iterator[None]:
    """`tf.config.optimizer` has no switch for common subexpressions, and cannot put a switch back to unset."""
    config = session_config(passes)
    config.allow_soft_placement = tf.config.get_soft_device_placement()
    context.context().function_call_options = context.FunctionCallOptions(config_proto=config)
    try:
        yield
    finally:
        context.context().function_call_options = None
