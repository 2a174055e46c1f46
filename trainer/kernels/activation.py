"""The activations that kernels can apply, as the numbers that an op's settings hold."""

from enum import IntEnum


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU6 = 2
    SILU = 3
    GELU = 4
