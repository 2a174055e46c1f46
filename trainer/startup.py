"""What must be set before TensorFlow runs its first op."""

import os
from typing import TYPE_CHECKING, Any

from trainer.config.schema import Config
from trainer.errors import BadInput

if TYPE_CHECKING:
    from trainer.devices import Devices


def start_tensorflow(config: Config, model: Any = None) -> "Devices":
    import keras
    import tensorflow as tf

    from trainer import devices, private

    if keras.backend.backend() != "tensorflow":
        raise BadInput(f"Keras is on its {keras.backend.backend()} backend. Set KERAS_BACKEND=tensorflow.")
    threads, flags = config.compile.threads, config.compile.xla_flags
    new_threads = threads and threads != tf.config.threading.get_intra_op_parallelism_threads()
    new_flags = flags and flags not in os.environ.get("XLA_FLAGS", "")
    if (new_threads or new_flags) and private.tensorflow_started():
        key = "compile.threads" if new_threads else "compile.xla_flags"
        raise BadInput(f"{key} comes too late. Call trainer.start(overrides) before you build the model.")
    if new_threads:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
    if new_flags:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()
    return devices.select(config.distribute, model)
