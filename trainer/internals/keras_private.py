"""What we need of Keras that it does not make public."""

import copy
import inspect
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, masking
from keras.src.backend.tensorflow import ops as backend_ops
from keras.src.backend.tensorflow import random as backend_random
from keras.src.backend.tensorflow import rnn
from keras.src.backend.tensorflow.trainer import Trainer
from keras.src.losses import loss as keras_loss
from keras.src.random import seed_generator
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.utils import rng_utils

from trainer.aliases import Batch, Nest
from trainer.internals.patching import patched

ATTENTION_CORE = "_compute_attention"  # the method of an attention layer between its projections
METRIC_FUNCTION = "_fn"  # where a metric that wraps a function keeps it
SAME_DATA = "_use_cached_eval_dataset"  # by which `fit` tells `evaluate` to take the data that it has opened
# Every call of `keras.ops` and `keras.activations` ends in a function of these modules.
backend_nn, backend_numpy = backend_ops.nn, backend_ops.numpy
mask_of, set_mask = masking.get_keras_mask, masking.set_keras_mask
data_adapter = data_adapters.get_data_adapter
split_validation = array_slicing.train_validation_split
global_seed = rng_utils.get_random_seed  # what `keras.utils.set_random_seed` was last given


def is_stock(model: keras.Model, method: str) -> bool:
    """Whether neither a subclass nor a tracker stands before Keras's `fit` or `evaluate`."""
    return getattr(getattr(model, method), "__func__", None) is vars(Trainer)[method]


@contextmanager
def body_replaced(method: str, replace: Callable[[Callable], Callable]) -> Iterator[None]:
    """Keras's `fit` or `evaluate` runs `replace(its body)`, also for those who hold the method already.

    A tracker such as MLflow keeps the function that it wraps, so a new attribute on the class would not reach it.
    """
    wrapper = vars(Trainer)[method]
    cell = wrapper.__closure__[wrapper.__code__.co_freevars.index("fn")]
    body = cell.cell_contents
    cell.cell_contents = replace(body)
    try:
        yield
    finally:
        cell.cell_contents = body


def evaluate_arguments(model: keras.Model, given: tuple, named: dict[str, Any]) -> tuple[bool, dict]:
    """Whether a call of `evaluate` asks for `fit`'s own data, and its other arguments by name."""
    bound = inspect.signature(inspect.unwrap(vars(Trainer)["evaluate"])).bind(model, *given, **named)
    bound.apply_defaults()
    asked = {name: value for name, value in bound.arguments.items() if name != "self"}
    asked |= asked.pop("kwargs")
    return asked.pop(SAME_DATA, False), asked


def metrics_as_list(model: keras.Model, logs: dict[str, Any]) -> Nest:
    """As `Model.evaluate` returns them without `return_dict`."""
    return model._flatten_metrics_in_order(logs)


def learning_rate_source(optimizer: keras.Optimizer) -> object:
    """The variable, schedule or function behind `optimizer.learning_rate`."""
    return getattr(optimizer, "_learning_rate", None)


def optimised_weights(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Those that it was built for, in the order of its own variables."""
    return optimizer._trainable_variables


def decay_exclusions(optimizer: keras.Optimizer, weights: Iterable[keras.Variable]) -> list[object]:
    """What `exclude_from_weight_decay` was told: a pattern of names, and places among the weights."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    places = [place for place, weight in enumerate(weights) if keys and optimizer._var_key(weight) in keys]
    return [pattern and sorted(pattern.pattern.split("|")), places]


def moments(optimizer: keras.Optimizer, weight: tf.Variable) -> list[tf.Variable]:
    """A weight's momentum and the running mean of its gradient's square, where Adam, RMSprop or SGD keeps them."""
    kept = (getattr(optimizer, name, ()) for name in ("momentums", "_momentums", "_velocities"))
    return [one[optimizer._get_variable_index(weight)].value for one in kept if one]


def decays(optimizer: keras.Optimizer, weight: tf.Variable) -> bool:
    """False for a weight that `exclude_from_weight_decay` has named."""
    return optimizer._use_weight_decay(weight)


def set_trainable(layer: keras.Layer, trainable: bool) -> None:
    """Of this layer and its own weights. The public attribute also sets every layer inside it."""
    layer._trainable = trainable
    for variable in layer._trainable_variables:
        variable.trainable = trainable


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


def strategy_of(model: keras.Model) -> tf.distribute.Strategy | None:
    """The strategy that the model was built under, if any."""
    return model._distribute_strategy


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    return model._compile_config.config


def is_activated(output: Nest) -> bool:
    """Whether it is straight out of a softmax or sigmoid."""
    return hasattr(output, "_keras_logits")


def with_policy(layer: keras.Layer, policy: str) -> AbstractContextManager:
    return patched(layer, _dtype_policy=keras.DTypePolicy(policy))


def call_model(model: keras.Model, x: Nest, training: bool) -> Nest:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def picks_cudnn(layer: keras.layers.LSTM | keras.layers.GRU) -> bool:
    """Keras goes by the layer's options, and by whether the machine has a GPU."""
    cell = layer.cell
    options = (cell.activation, cell.recurrent_activation, layer.unroll, cell.use_bias)
    wanted = layer.use_cudnn in ("auto", True) and not cell.recurrent_dropout
    return wanted and bool(rnn.cudnn_ok(*options, getattr(cell, "reset_after", None)))


def compute_loss(model: keras.Model, x: Nest, y: Nest, y_pred: Nest, weights: Nest, training: bool) -> tf.Tensor:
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

    def reducing(
        values: tf.Tensor, sample_weight: tf.Tensor | None, mask: tf.Tensor | None, reduction: str | None, dtype: str
    ) -> tf.Tensor:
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


def masked_weights(sample_weight: tf.Tensor | None, mask: tf.Tensor | None) -> tf.Tensor:
    return keras_loss.apply_mask(sample_weight, mask, "float32", "sum")


def global_seed_state() -> keras.Variable:
    """What `keras.random` uses when given no seed. Making it must not use up one of Python's random numbers."""
    before = random.getstate()
    state = seed_generator.global_seed_generator().state
    random.setstate(before)
    return state


def next_seed(generator: keras.random.SeedGenerator) -> tf.Tensor:
    """As Keras hands it to TensorFlow for one draw."""
    return backend_random._cast_seed(generator.next())


def attention_parts(attention: keras.Layer) -> tuple[float, keras.Layer, keras.Layer]:
    """The scale of its scores, its softmax, and the dropout of its weights. A subclass may build neither."""
    is_grouped = isinstance(attention, keras.layers.GroupQueryAttention)
    scale = attention._inverse_sqrt_head_dim if is_grouped else attention._inverse_sqrt_key_dim
    return scale, getattr(attention, "_softmax", None), getattr(attention, "_dropout_layer", None)


def own_kernel(dense: keras.Layer) -> keras.Variable:
    """Without the product of LoRA's two matrices, which the public `kernel` adds."""
    return dense._kernel


def uncast(variable: keras.Variable) -> tf.Variable:
    """Inside a layer of mixed precision, the public `value` is cast."""
    return variable._value


def call_scopes() -> Callable[[], AbstractContextManager]:
    """What a layer's `call` runs under now, such as `training` and the casting of weights, to enter again later."""
    held = vars(global_state.GLOBAL_STATE_TRACKER)
    now = {"current_call_ctx": copy.copy(held["current_call_ctx"]), "autocast_scope": held.setdefault("autocast_scope")}
    return lambda: patched(global_state.GLOBAL_STATE_TRACKER, **now)


def wants_attention_scores(attention: keras.Layer, arguments: dict[str, Any]) -> bool:
    """MultiHeadAttention tells its core by an argument, and GroupQueryAttention by an attribute."""
    if isinstance(attention, keras.layers.GroupQueryAttention):
        return attention._return_attention_scores
    return arguments.get("return_attention_scores", False)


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

        def known_key(variable: keras.Variable) -> object:
            return aliases.get(key_of(variable), key_of(variable))

        for optimizer in optimizers:
            strategy = tf.distribute.get_strategy()
            stack.enter_context(patched(optimizer, _var_key=known_key, _distribution_strategy=strategy))
        yield


def array_inputs(adapter: DataAdapter) -> tuple[Batch, int] | None:
    """The checked and packed `(x, y, sample_weight)` of an adapter over arrays, and its batch size."""
    if not isinstance(adapter, data_adapters.ArrayDataAdapter):
        return None
    return array_slicing.convert_to_sliceable(adapter._inputs, "tensorflow"), adapter.batch_size


def start_adapter_at(adapter: DataAdapter, epoch: int) -> None:
    """An adapter seeds its shuffle with this count."""
    adapter._epoch = epoch


def abandon_epoch(adapter: DataAdapter) -> None:
    """Stop a `PyDataset`'s workers without calling its `on_epoch_end`."""
    if isinstance(adapter, data_adapters.py_dataset_adapter.PyDatasetAdapter):
        with patched(adapter.py_dataset, on_epoch_end=lambda: None):
            adapter.on_epoch_end()
