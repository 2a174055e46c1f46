"""KerasHub's rotary position embedding in one pass, where it splits, stacks, multiplies and adds."""

from collections.abc import Callable

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import Rewrite, Target, with_gradient, without_kernels
from trainer.internals import hub_private
from trainer.kernels import bridge


def rotate(
    layer: keras.Layer, target: Target, original: Callable, x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor
) -> Nest:
    if not all(target.has_kernel_for(one) and one.shape.rank == 4 for one in (x, cos, sin)) or cos.shape[2] != 1:
        return NotImplemented

    def turned(x: tf.Tensor, *tables: tf.Tensor, transposed: bool) -> tf.Tensor:
        # One position may stand for all.
        shape = [keras.ops.shape(cos)[0], keras.ops.shape(x)[1], x.shape[3]]
        whole = [tf.broadcast_to(tf.squeeze(table, 2), shape) for table in tables]
        return bridge.op("rotary", "rotate")(x, *whole, transposed=transposed)

    def backward(x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor, grad: tf.Tensor) -> tuple:
        # These two are pruned unless the positions are learnt.
        with tf.GradientTape() as tape:
            tape.watch([cos, sin])
            y = original(x, cos, sin)
        return turned(grad, cos, sin, transposed=True), *tape.gradient(y, [cos, sin], grad)

    return with_gradient(lambda *given: (turned(*given, transposed=False), ()), backward, original, x, cos, sin)


REWRITE = Rewrite(
    "fused_rotary",
    (),
    without_kernels,
    rotate,
    hub_private.ROTATION,
    kernels=("rotary",),
    other_kind=hub_private.kind_among(hub_private.ROTARY),
)
