"""The activations that kernels can apply, as the numbers that an op's settings hold."""

import math
import struct
from enum import IntEnum


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU6 = 2
    SILU = 3
    GELU = 4
    GELU_BY_TANH = 5


# That approximation is x * sigmoid(x * (linear + cubic * x * x)).
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def leaky_relu(slope: float) -> int:
    """Any larger number than those above is a leaky ReLU, as the bits of its positive float32 slope."""
    return int.from_bytes(struct.pack(">f", slope))
