"""The recurrent layers that Keras hands to cuDNN, and what cuDNN cannot take."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.devices.group import on_host
from trainer.internals import keras_private
from trainer.internals.patching import patched

KINDS = (keras.layers.LSTM, keras.layers.GRU)
WAY_ROUND = "Give the layer use_cudnn=False, or use compile=xla compile.xla_reach=step."


def layers_of(model: keras.Model) -> list[keras.Layer]:
    """Those that Keras would run on cuDNN. A machine without a GPU has none."""
    return [
        layer
        for layer in keras_private.layers_of(model)
        if isinstance(layer, KINDS) and keras_private.picks_cudnn(layer)
    ]


@functools.cache
def works(device: str) -> bool:
    """A GPU from a plug-in has no cuDNN. Keras falls back on its own loop when it runs eagerly, and not in a graph."""
    constant = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros", "seed": 0}
    try:
        with tf.init_scope(), tf.device(device):
            keras.layers.LSTM(1, use_cudnn=True, name="cudnn_probe", **constant)(tf.zeros([1, 1, 1]))
    except ValueError, tf.errors.OpError:
        return False
    return True


@contextmanager
def generic_loops(model: keras.Model) -> Iterator[None]:
    """Recurrent layers take Keras's own loop, which runs on any device and under XLA."""
    with ExitStack() as stack:
        for layer in keras_private.layers_of(model):
            if isinstance(layer, KINDS):
                stack.enter_context(patched(layer, use_cudnn=False))
        yield


def runs(model: keras.Model, device: str) -> bool:
    """Whether the model uses cuDNN on this device, outside XLA."""
    return tf.DeviceSpec.from_string(device).device_type == "GPU" and bool(layers_of(model)) and works(device)


def where_it_runs(model: keras.Model, device: str) -> AbstractContextManager:
    """Keras picks cuDNN wherever the machine has a GPU, also for a model on the CPU."""
    return generic_loops(model) if layers_of(model) and not runs(model, device) else nullcontext()


def unfit_mask(model: keras.Model, spec: Nest, inputs: Iterable[Nest]) -> str | None:
    """Why cuDNN would stop at one of these inputs: it takes no empty sequence, and padding only at the end."""
    layers, flat = layers_of(model), tf.nest.flatten(spec)
    if not all(isinstance(one, tf.TensorSpec) for one in flat):
        return None
    faults: dict[str, tf.Tensor] = {}

    def trace(*leaves: tf.Tensor) -> None:
        graph = tf.compat.v1.get_default_graph()

        def noting(
            layer: keras.Layer,
            loop: Callable,
            sequences: tf.Tensor,
            initial_state: Nest,
            mask: tf.Tensor | None,
            **more: object,
        ) -> Nest:
            mask = keras.tree.flatten(mask)[0]
            if mask is not None and tf.compat.v1.get_default_graph() is graph:
                mask = tf.cast(mask, tf.bool)
                faults[f"an empty sequence, which reaches {layer.name}"] = ~tf.reduce_all(tf.reduce_any(mask, 1))
                gap = tf.reduce_any(mask[:, 1:] & ~mask[:, :-1])
                faults[f"a sequence with padding before its end, which reaches {layer.name}"] = gap
            return loop(sequences, initial_state, mask, **more)

        with ExitStack() as stack:
            stack.enter_context(generic_loops(model))
            stack.callback(keras_private.forget_losses, model)
            for layer in layers:
                stack.enter_context(patched(layer, inner_loop=functools.partial(noting, layer, layer.inner_loop)))
            keras_private.call_model(model, tf.nest.pack_sequence_as(spec, list(leaves)), training=False)

    try:
        traced = tf.compat.v1.wrap_function(trace, [tf.TensorSpec([None, *one.shape[1:]], one.dtype) for one in flat])
    # A model that cannot be traced as it is goes unchecked. If that is a fault, training will show it.
    except Exception:
        return None
    if not faults:
        return None
    # Cut down to what the masks depend on, which is seldom more than a comparison with the padding.
    masks_only = traced.prune(traced.inputs[: len(flat)], faults)
    with on_host():
        found = (fault for x in inputs for fault, met in masks_only(*tf.nest.flatten(x)).items() if met)
        return next((f"The data has {fault}, and cuDNN cannot take that. {WAY_ROUND}" for fault in found), None)
