"""CPU kernels, written in Numba and run as TensorFlow ops. They know nothing of Keras. See docs/kernels.md."""
