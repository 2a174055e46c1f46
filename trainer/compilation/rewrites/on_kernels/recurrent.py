"""A recurrent cell run over whole sequences. Tensors have the batch first."""

from collections.abc import Callable

import tensorflow as tf

from trainer.compilation.rewrites.base import with_gradient
from trainer.compilation.rewrites.on_kernels.convolution import LEAST_CHANNELS_TO_ROUND, dense_gradient, paired
from trainer.kernels import bridge

GRU_GATES = 3


def recurrence(
    projected: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor,
    mask: tf.Tensor | None,
    states: list[tf.Tensor],
    sequences: bool,
    plain: Callable,
    bfloat16: bool = False,
) -> list[tf.Tensor]:
    """The last states, followed by every step's output if `sequences` is set. Only a GRU uses the bias."""
    gates, count = kernel.shape[1] // kernel.shape[0], len(states)
    pairs = bfloat16 and kernel.shape[0] >= LEAST_CHANNELS_TO_ROUND
    settings = {"gates": gates, "pairs": pairs, "width": kernel.shape[1]}

    def forward(projected: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, *states: tf.Tensor) -> tuple:
        kernel = paired(kernel, 0) if pairs else kernel
        outputs, h, c, *kept = bridge.op("recurrent", "recurrence")(
            projected, kernel, bias if gates == GRU_GATES else None, states[0], states[-1], mask, **settings
        )
        return [h, c][:count] + [outputs] * sequences, kept

    def backward(_projected: tf.Tensor, kernel: tf.Tensor, _bias: tf.Tensor, *rest: tf.Tensor) -> tuple:
        before, kept, *grads = rest[count:]
        kernel = paired(kernel, 1) if pairs else kernel
        projected_grad, recurrent_grad, *state_grads = bridge.op("recurrent", "recurrence_gradient")(
            kernel, before, kept, mask, grads[-1] if sequences else None, grads[0], grads[count - 1], **settings
        )
        recurrent_grad = tf.ensure_shape(recurrent_grad, projected_grad.shape) if gates == GRU_GATES else projected_grad
        return projected_grad, *dense_gradient(before, recurrent_grad, bfloat16), *state_grads[:count]

    return with_gradient(forward, backward, plain, projected, kernel, bias, *states)
