"""Our CPU kernels as differentiable functions of tensors, a file for each family."""
