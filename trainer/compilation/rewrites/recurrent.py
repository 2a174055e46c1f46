"""LSTM, GRU and SimpleRNN with their large matrix products outside the time loop.

Keras multiplies each step's input by the kernel, and adds up both kernels' gradients step by step. Here the inputs of
all steps are projected at once, and each kernel's gradient is one product. The loop keeps only what is recurrent.
"""

from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target
from trainer.compilation.rewrites.cells import CELLS
from trainer.compilation.rewrites.on_kernels.convolution import dense
from trainer.compilation.rewrites.on_kernels.recurrent import recurrence
from trainer.compilation.rewrites.products import project
from trainer.compilation.rewrites.time_loop import TimeLoop
from trainer.devices import hardware

# A step's work is too small to share among cores, so each core runs the loop on rows of its own.
LEAST_ROWS_PER_LANE = 8
MAX_LANES = 4


def declines(layer: keras.Layer, target: Target) -> str | None:
    cell = layer.cell
    if target.device == "GPU" and not target.in_xla:
        return "cuDNN runs it"
    gate = getattr(cell, "recurrent_activation", keras.activations.sigmoid)
    if cell.activation is not keras.activations.tanh or gate is not keras.activations.sigmoid:
        return "its activations are not tanh and sigmoid"
    if cell.recurrent_dropout or getattr(cell, "implementation", 2) != 2:
        return "it has recurrent_dropout"
    return None if getattr(cell, "reset_after", True) else "it has reset_after=False"


def inner_loop(
    layer: keras.Layer,
    target: Target,
    original: Callable,
    sequences: tf.Tensor,
    initial_state: Nest,
    mask: tf.Tensor | None,
    training: bool | None = False,
) -> Nest:
    if not isinstance(sequences, tf.Tensor):
        return NotImplemented
    if training and layer.cell.dropout:
        sequences *= layer.cell.get_dropout_mask(sequences[:, 0, :])[:, None, :]
    mask = keras.tree.flatten(mask)[0]
    states = [tf.cast(state, tf.float32) for state in keras.tree.flatten(initial_state)]
    loop = TimeLoop(CELLS[type(layer)], target, len(states), mask is not None, layer.return_sequences)
    mask = tf.ones(keras.ops.shape(sequences)[:2], tf.bool) if mask is None else tf.cast(mask, tf.bool)
    sequences, mask = (sequences[:, ::-1], mask[:, ::-1]) if layer.go_backwards else (sequences, mask)
    run = _on_kernels if target.has_kernel_for(sequences) else _in_lanes
    results = run(layer.cell, loop, sequences, mask, states)
    outputs = results[-1] if loop.sequences else results[0][:, None]
    if loop.masked:
        # A masked step repeats the last output, and before the first real step that is zero, whatever the state.
        shown = mask if layer.zero_output_for_mask else tf.cumsum(tf.cast(mask, tf.int32), 1) > 0
        outputs = tf.where((shown if loop.sequences else shown[:, -1:])[:, :, None], outputs, 0.0)
    return outputs[:, -1], outputs, results[: len(states)]


def _lanes(rows: int | None, target: Target) -> int | list[int]:
    if rows is None or target.device != "CPU":
        return 1
    lanes = max(min(MAX_LANES, hardware.cores(), rows // LEAST_ROWS_PER_LANE), 1)
    return [(rows + lane) // lanes for lane in range(lanes)]


def _biases(cell: keras.Layer) -> tuple[tf.Tensor | None, tf.Tensor]:
    """Of the inputs' product, and of the recurrent one."""
    if cell.bias is not None and cell.bias.shape.rank == 2:
        return cell.bias[0], tf.cast(cell.bias[1], tf.float32)
    return cell.bias, tf.zeros(cell.kernel.shape[1])


def _swapped(x: tf.Tensor) -> tf.Tensor:
    """Between the batch first and time first."""
    return tf.transpose(x, [1, 0, 2])


def _in_lanes(cell: keras.Layer, loop: TimeLoop, x: tf.Tensor, mask: tf.Tensor, states: list) -> list[tf.Tensor]:
    """The last states, followed by every step's output if that is wanted."""

    def run(x: tf.Tensor, mask: tf.Tensor, *states: tf.Tensor) -> list[tf.Tensor]:
        bias, recurrent_bias = _biases(cell)
        projected, kernel = (
            project(_swapped(x), cell.kernel, bias, loop.target),
            tf.cast(cell.recurrent_kernel, x.dtype),
        )
        return _looped(loop, mask, projected, kernel, recurrent_bias, *states)

    parts = [tf.split(one, _lanes(x.shape[0], loop.target)) for one in (x, mask, *states)]
    return [tf.concat(list(lanes), 0) for lanes in zip(*map(run, *parts, strict=True), strict=True)]


def _looped(
    loop: TimeLoop, mask: tf.Tensor, projected: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, *states: tf.Tensor
) -> list[tf.Tensor]:
    """Only `projected` has time first."""
    results = loop(projected, kernel, bias, _swapped(mask[:, :, None]), list(states))
    return [*results[: len(states)], *map(_swapped, results[len(states) :])]


def _on_kernels(cell: keras.Layer, loop: TimeLoop, x: tf.Tensor, mask: tf.Tensor, states: list) -> list[tf.Tensor]:
    def plain(projected: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
        return _looped(loop, mask, _swapped(projected), *rest)

    bias, recurrent_bias = _biases(cell)
    weights = (cell.recurrent_kernel, recurrent_bias)
    bfloat16 = loop.target.bfloat16_products
    projected = dense(x, cell.kernel, bias, bfloat16=bfloat16)
    return recurrence(projected, *weights, mask if loop.masked else None, states, loop.sequences, plain, bfloat16)


REWRITE = Rewrite(
    "hoisted_recurrence", tuple(CELLS), declines, inner_loop, "inner_loop", kernels=("convolution", "recurrent")
)
