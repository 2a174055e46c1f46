"""TensorFlow's settings for the whole process: those that must precede its first op, and those that last a run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from trainer.compilation import legality
from trainer.config.environment import cache_folder
from trainer.config.schema import Config
from trainer.errors import BadInput

if TYPE_CHECKING:
    import keras

    from trainer.devices import Devices


def start_tensorflow(config: Config, model: keras.Model | None = None) -> Devices:
    legality.check_config(config)
    import keras
    import tensorflow as tf

    from trainer import devices
    from trainer.internals import tf_private
    from trainer.kernels import bridge

    if keras.backend.backend() != "tensorflow":
        raise BadInput(f"Keras is on its {keras.backend.backend()} backend. Set KERAS_BACKEND=tensorflow.")
    threads, flags = config.compile.threads, config.compile.xla_flags
    new_threads = threads and threads != tf.config.threading.get_intra_op_parallelism_threads()
    new_flags = flags and flags not in os.environ.get("XLA_FLAGS", "")
    if (new_threads or new_flags) and tf_private.tensorflow_started():
        key = "compile.threads" if new_threads else "compile.xla_flags"
        raise BadInput(f"{key} comes too late. Call trainer.start(overrides) before you build the model.")
    if new_threads:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
    if new_flags:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()
    bridge.use_cache(cache_folder(config.compile.cache_dir))
    return devices.select(config.distribute, model)


@contextmanager
def process_settings(config: Config, devices: Devices) -> Iterator[None]:
    """TensorFlow's global switches and its default device, put back afterwards."""
    import tensorflow as tf

    from trainer.internals import tf_private

    with ExitStack() as stack:
        if config.deterministic and not tf_private.determinism_enabled():
            tf.config.experimental.enable_op_determinism()
            stack.callback(tf_private.disable_determinism)
        if config.compile.tf32 is not None:
            switch = tf.config.experimental.enable_tensor_float_32_execution
            stack.callback(switch, tf.config.experimental.tensor_float_32_execution_enabled())
            switch(config.compile.tf32)
        stack.enter_context(tf_private.outside_strategy_scope())
        stack.enter_context(devices.on_first())
        yield
