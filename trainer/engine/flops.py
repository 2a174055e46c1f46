"""The arithmetic in a model's matrix products and convolutions."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from trainer.internals import tf_private

# The usual estimate of a step: the forward pass, and twice that for the gradients of inputs and weights.
PASSES_PER_STEP = 3


@contextmanager
def counted() -> Iterator[Counter[str]]:
    """Adds up the FLOPs of what runs eagerly, by the op's type."""
    counts: Counter[str] = Counter()

    def count(op: str, inputs: tuple, attributes: dict[str, Any], outputs: tuple) -> None:
        if terms := _terms_per_output(op, inputs, attributes):
            counts[op] += 2 * terms * math.prod(outputs[0].shape)

    with tf_private.watching_ops(count):
        yield counts


def _terms_per_output(op: str, inputs: tuple, attributes: dict[str, Any]) -> int:
    if op == "MatMul" or op.startswith("BatchMatMul"):
        return inputs[0].shape[-2 if attributes.get("transpose_a") or attributes.get("adj_x") else -1]
    if op in ("Conv2D", "Conv3D"):
        return math.prod(inputs[1].shape[:-1])
    if op == "DepthwiseConv2dNative":
        return math.prod(inputs[1].shape[:2])
    if op == "Einsum" and len(inputs) == 2:
        operands, output = tf.compat.as_str(attributes["equation"]).split("->")
        before, _, after = operands.split(",")[0].partition("...")
        shape = tuple(inputs[0].shape)
        sizes = dict(zip(before + after, shape[: len(before)] + shape[len(shape) - len(after) :], strict=True))
        return math.prod(size for letter, size in sizes.items() if letter not in output)
    return 0
