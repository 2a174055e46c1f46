"""Exponentials and activations of a vector, accurate to float32. A NaN stays a NaN."""

import math

import numpy as np

from trainer.kernels.activation import GELU_CUBIC, GELU_LINEAR, Activation
from trainer.kernels.base.native import inline
from trainer.kernels.base.vectors import Vector, bits_as_exponent, splat, where

_, RELU, RELU6, SILU, GELU, GELU_BY_TANH = map(int, Activation)
# Adding this rounds a float32 to a whole number, and leaves that number plus the exponent's bias in the lowest bits.
ROUNDER = 1.5 * 2**23 + 127
LN2_HIGH = 0.693359375  # short enough that its multiples are exact
LN2_LOW = math.log(2) - LN2_HIGH


@inline
def _clipped(x: Vector, low: float, high: float) -> Vector:
    return where(x < low, low, where(x > high, high, x))


@inline
def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """A power of two and a small rest, with exp(x) = power * (1 + rest)."""
    rounded = x * (1 / math.log(2)) + ROUNDER
    whole = rounded - ROUNDER
    r = x - whole * LN2_HIGH - whole * LN2_LOW
    series = 1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))
    return bits_as_exponent(rounded), r + r * r * series


@inline
def exp(x: Vector) -> Vector:
    power, rest = _exp_parts(_clipped(x, -88.0, 89.0))
    return power * (1.0 + rest)


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@inline
def tanh(x: Vector) -> Vector:
    power, rest = _exp_parts(_clipped(x + x, -20.0, 20.0))
    expm1 = power * rest + (power - 1.0)
    return expm1 / (expm1 + 2.0)


@inline
def _normal_distribution(x: Vector) -> tuple[Vector, Vector]:
    """Its cumulative function, within 7.5e-8 by formula 26.2.17 of Abramowitz and Stegun, and its density."""
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    t = 1.0 / (1.0 + 0.2316419 * where(x < 0.0, 0.0 - x, x))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return where(x < 0.0, tail, 1.0 - tail), density


@inline
def _slope(leaky_relu: int) -> Vector:
    return splat(np.int32(leaky_relu).view(np.float32))


@inline
def activate(x: Vector, activation: int) -> Vector:
    if activation == RELU:
        return where(x < 0.0, 0.0, x)
    if activation == RELU6:
        return _clipped(x, 0.0, 6.0)
    if activation == SILU:
        return x * sigmoid(x)
    if activation == GELU:
        return x * _normal_distribution(x)[0]
    if activation == GELU_BY_TANH:
        return x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))
    return where(x > 0.0, x, x * _slope(activation)) if activation else splat(x)


@inline
def through_activation(grad: Vector, x: Vector, activation: int) -> Vector:
    """The gradient of `x`, from that of `activate(x)`."""
    if activation == RELU:
        return where(x > 0.0, grad, 0.0)
    if activation == RELU6:
        return where((x > 0.0) & (x < 6.0), grad, 0.0)
    if activation == SILU:
        gate = sigmoid(x)
        return grad * gate * (1.0 + x * (1.0 - gate))
    if activation == GELU:
        cumulative, density = _normal_distribution(x)
        return grad * (cumulative + x * density)
    if activation == GELU_BY_TANH:
        x = _clipped(x, -20.0, 20.0)  # where the slope is 0 or 1, and no square overflows
        gate = sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))
        return grad * gate * (1.0 + x * (1.0 - gate) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x))
    return where(x > 0.0, grad, grad * _slope(activation)) if activation else splat(grad)
