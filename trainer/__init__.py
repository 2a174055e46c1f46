"""Train Keras 3 models on TensorFlow with measured compile choices. Importing this does not load TensorFlow."""

from trainer.api import enabled, fit, start
from trainer.errors import BadInput, Diverged, Interrupted, TrainerError

__all__ = ["BadInput", "Diverged", "Interrupted", "TrainerError", "enabled", "fit", "start"]
