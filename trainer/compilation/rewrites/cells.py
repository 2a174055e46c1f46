"""One time step of each recurrent cell, and its gradient, without the matrix products.

`forward(projected, recurrent, states)` gives the new states, the output first, and what its gradient will need.
`backward(kept, states, grads)` gives the grads of `projected`, of `recurrent` (None if the same), and of the old
states apart from their way through `recurrent`.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf


class Cell(NamedTuple):
    forward: Callable
    backward: Callable


def _lstm(projected: tf.Tensor, recurrent: tf.Tensor, states: list) -> tuple[list, list]:
    # A sigmoid is a tanh, halved and shifted, so one pass over all four gates serves.
    units = states[0].shape[-1]
    half = tf.constant([0.5] * 2 * units + [1.0] * units + [0.5] * units)
    gates = tf.tanh((projected + recurrent) * half) * half + (1 - half)
    i, f, g, o = tf.split(gates, 4, -1)
    carry = f * states[1] + i * g
    return [o * tf.tanh(carry), carry], [gates]


def _lstm_gradient(kept: list, states: list, grads: list) -> tuple:
    i, f, g, o = tf.split(kept[0], 4, -1)
    squashed = tf.tanh(f * states[1] + i * g)
    carry = grads[1] + grads[0] * o * (1 - squashed * squashed)
    gates = [carry * g * i * (1 - i), carry * states[1] * f * (1 - f), carry * i * (1 - g * g)]
    return tf.concat([*gates, grads[0] * squashed * o * (1 - o)], -1), None, [None, carry * f]


def _gru(projected: tf.Tensor, recurrent: tf.Tensor, states: list) -> tuple[list, list]:
    edge = 2 * states[0].shape[-1]
    gates = tf.tanh((projected[:, :edge] + recurrent[:, :edge]) * 0.5) * 0.5 + 0.5
    update, reset = tf.split(gates, 2, -1)
    candidate = tf.tanh(projected[:, edge:] + reset * recurrent[:, edge:])
    return [update * states[0] + (1 - update) * candidate], [gates, candidate, recurrent[:, edge:]]


def _gru_gradient(kept: list, states: list, grads: list) -> tuple:
    (update, reset), candidate, recurrent = tf.split(kept[0], 2, -1), *kept[1:]
    inner = grads[0] * (1 - update) * (1 - candidate * candidate)
    gates = [grads[0] * (states[0] - candidate) * update * (1 - update), inner * recurrent * reset * (1 - reset)]
    return tf.concat([*gates, inner], -1), tf.concat([*gates, inner * reset], -1), [grads[0] * update]


def _simple(projected: tf.Tensor, recurrent: tf.Tensor, states: list) -> tuple[list, list]:
    output = tf.tanh(projected + recurrent)
    return [output], [output]


def _simple_gradient(kept: list, states: list, grads: list) -> tuple:
    return grads[0] * (1 - kept[0] * kept[0]), None, [None]


CELLS = {
    keras.layers.LSTM: Cell(_lstm, _lstm_gradient),
    keras.layers.GRU: Cell(_gru, _gru_gradient),
    keras.layers.SimpleRNN: Cell(_simple, _simple_gradient),
}
