"""The typed config, how Hydra composes it, and what makes it valid. Nothing here loads TensorFlow."""
