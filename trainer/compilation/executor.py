"""Which of TensorFlow's two executors starts the ops of a step.

The usual one hands ops from thread to thread. Our kernels use every core themselves, so on few cores that only wakes
threads and cools caches, which takes up to a third of a small step. The single-threaded one runs op after op.
It gets no help from Grappler or oneDNN inside a loop, leaves no op in a profile, and takes up to a fifth more memory.
"""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.operations import LOOPS, PRODUCTS, walk
from trainer.compilation.rewrites.on_kernels.shapes import LIKELY_SIZE
from trainer.devices import hardware
from trainer.kernels import bridge

MOST_CORES = 4  # with more, small ops gain by running side by side
MOST_BYTES = 512 * 2**20  # of all that the kernels of a step give
CANNOT_RUN = ("Switch", "RefSwitch", "Enter", "Collective", "Iterator")
CHECKS = ("Assert", "CheckNumerics")  # whose error would not say where the user wrote them


def suits_one_thread(graph: tf.Graph) -> bool:
    """For a step on kernels. It goes by the trace and never by a timing, since the two may round differently."""
    # On one thread, nothing is handed over anyway.
    threads = min(tf.config.threading.get_inter_op_parallelism_threads() or hardware.cores(), hardware.cores())
    if threads == 1 or hardware.cores() > MOST_CORES:
        return False
    ops = [found.op for found in walk(graph)]
    results = [one for op in ops if op.type.startswith(bridge.OP_PREFIX) for one in op.outputs if one.shape.rank]
    size = sum(one.dtype.size * math.prod(axis or LIKELY_SIZE for axis in one.shape) for one in results)
    return 0 < size <= MOST_BYTES and not any(map(_needs_the_usual, ops))


def either(condition: tf.Tensor, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    """A `tf.cond` that suits one thread, as two loops of one turn or none."""
    once_if(condition, then)
    once_if(~condition, otherwise)


def once_if(condition: tf.Tensor, branch: Callable[..., Sequence[tf.Tensor] | None], *values: tf.Tensor) -> Nest:
    """`branch(*values)` if the condition holds, and else the `values`. A `tf.cond` would not suit one thread."""

    def turn(_: tf.Tensor, *given: tf.Tensor) -> list[tf.Tensor]:
        results = branch(*given) or ()
        return [tf.constant(False), *results]

    return tf.while_loop(lambda is_due, *_: is_due, turn, [condition, *values], parallel_iterations=1)[1:]


def _needs_the_usual(op: tf.Operation) -> bool:
    if op.type in LOOPS:
        return False
    # A branch or a call would block its thread until another has run it, and there may be none left.
    calls = any(value.HasField("func") or value.list.func for value in op.node_def.attr.values())
    # TensorFlow's own products, and their gradients, are what oneDNN would replace.
    return calls or op.type.startswith(CANNOT_RUN + CHECKS) or any(product in op.type for product in PRODUCTS)
