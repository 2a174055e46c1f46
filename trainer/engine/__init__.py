"""The step and the loop around it. It knows nothing of Hydra, files or TensorBoard."""
