"""The activations that kernels can apply, as the numbers that an op's settings hold."""

import struct
from enum import IntEnum


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU6 = 2
    SILU = 3
    GELU = 4


def leaky_relu(slope: float) -> int:
    """Any larger number than those above is a leaky ReLU, as the bits of its positive float32 slope."""
    return int.from_bytes(struct.pack(">f", slope))
