"""How layers are fused: a kernel's result remembers what it was made from, and the next kernel may start from that.

Only values are computed another way. Every tensor keeps its place on the tape, and one that nothing reads any longer is
pruned from the graph. So this works in any model's code, and is right whoever else uses the tensor.
"""

import tensorflow as tf


def remember(tensor: tf.Tensor, origin: tuple) -> tf.Tensor:
    if tf.is_symbolic_tensor(tensor):
        tensor.kernel_origin = origin
    return tensor


def origin_of[Origin](tensor: tf.Tensor, kind: type[Origin]) -> Origin | None:
    origin = getattr(tensor, "kernel_origin", None)
    return origin if isinstance(origin, kind) else None
