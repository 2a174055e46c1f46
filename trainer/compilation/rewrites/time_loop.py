"""A cell run over time, and back again for its gradient. Tensors have time first, and states are float32."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import keras
import tensorflow as tf

from trainer.compilation.rewrites.base import Target, region, with_gradient
from trainer.compilation.rewrites.cells import Cell
from trainer.compilation.rewrites.products import multiply, multiply_transposed, rounded
from trainer.internals import tf_private


@dataclass(frozen=True)
class TimeLoop:
    """Equal loops share their compiled regions, which is why this is a frozen value."""

    cell: Cell
    target: Target
    states: int
    masked: bool
    sequences: bool  # whether every step's output is wanted
    narrow: bool = False  # whether the projections and their grads cross the loop in bfloat16

    def packed(self, x: tf.Tensor) -> tf.Tensor:
        """XLA on a CPU widens a whole array of bfloat16 to slice or stack it, and leaves integers as they are."""
        return tf.bitcast(tf.cast(x, tf.bfloat16), tf.uint16) if self.narrow else x

    def unpacked(self, x: tf.Tensor) -> tf.Tensor:
        return tf.bitcast(x, tf.bfloat16) if self.narrow else x

    def __call__(
        self, projected: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None, mask: tf.Tensor | None, states: list
    ) -> list[tf.Tensor]:
        """The last states, followed by every step's output if that is wanted."""
        target, count = self.target, self.states
        narrow = target.regions and target.device == "CPU" and projected.dtype == tf.bfloat16
        loop = replace(self, target=replace(target, bfloat16_products=True), narrow=True) if narrow else self

        def forward(projected: tf.Tensor, *rest: tf.Tensor) -> tuple:
            return region(_Forward(loop), target)(mask, loop.packed(projected), *rest)

        def backward(projected: tf.Tensor, kernel: tf.Tensor, _bias: tf.Tensor, *rest: tf.Tensor) -> tuple:
            stacked, of_states = region(_Backward(loop), target)(mask, kernel, *rest[count:])
            of_projected, of_recurrent = loop.unpacked(stacked[0]), loop.unpacked(stacked[-1])
            outputs, grads = (tf.reshape(x, [-1, x.shape[-1]]) for x in (rest[count], of_recurrent))
            of_kernel = multiply_transposed(tf.cast(outputs, kernel.dtype), tf.cast(grads, kernel.dtype), target)
            of_bias = tf.reduce_sum(tf.cast(grads, tf.float32), 0)
            return tf.cast(of_projected, projected.dtype), of_kernel, of_bias, *of_states

        def plain(*inputs: tf.Tensor) -> list[tf.Tensor]:
            return _Forward(replace(self, target=Target(target.device)))(mask, *inputs)[0]

        return with_gradient(forward, backward, plain, projected, kernel, bias, *states)


def _scan(step: Callable, carried: list, steps: tf.Tensor, backwards: bool) -> tuple[list, list]:
    """`step(time, carried)` gives the next `carried`, and tensors to stack over time."""
    shapes = step(0, carried)[1]  # pruned from the graph: only their shapes are used
    stacks = [tf.TensorArray(one.dtype, steps, element_shape=one.shape) for one in shapes]

    def body(count: tf.Tensor, carried: list, stacks: list) -> tuple:
        time = steps - 1 - count if backwards else count
        following, made = step(time, carried)
        following = [tf.ensure_shape(new, old.shape) for new, old in zip(following, carried, strict=True)]
        return count + 1, following, [stack.write(time, one) for stack, one in zip(stacks, made, strict=True)]

    start = (tf.constant(0), carried, stacks)
    _, carried, stacks = tf.while_loop(lambda count, *_: count < steps, body, start, maximum_iterations=steps)
    return carried, [stack.stack() for stack in stacks]


@dataclass(frozen=True)
class _Forward:
    loop: TimeLoop

    def __call__(
        self,
        mask: tf.Tensor | None,
        projected: tf.Tensor,
        kernel: tf.Tensor,
        bias: tf.Tensor | None,
        *initial: tf.Tensor,
    ) -> tuple:
        loop = self.loop
        kernel = rounded(tf.cast(kernel, tf.float32), loop.target)

        def step(time: tf.Tensor, states: list) -> tuple:
            recurrent = multiply(states[0], kernel, loop.target) + bias
            now = tf.cast(loop.unpacked(tf.gather(projected, time)), tf.float32)
            new, kept = loop.cell.forward(now, recurrent, states)
            if loop.masked:
                new = [tf.where(tf.gather(mask, time), *pair) for pair in zip(new, states, strict=True)]
            return new, [*states, *kept]

        last, kept = _scan(step, list(initial), keras.ops.shape(projected)[0], backwards=False)
        return [*last, tf.concat([kept[0][1:], last[0][None]], 0)] if loop.sequences else last, kept


@dataclass(frozen=True)
class _Backward:
    loop: TimeLoop

    def __call__(self, mask: tf.Tensor | None, kernel: tf.Tensor, *rest: tf.Tensor) -> tuple:
        loop, count = self.loop, self.loop.states
        kept, grads = rest[: -count - loop.sequences], rest[-count - loop.sequences :]
        # Without barriers XLA on a CPU repeats the transpose at every step, and fuses the slices into loops that it
        # then cannot vectorise.
        compiled = loop.target.in_xla or loop.target.regions
        apart = tf_private.xla_barrier if compiled and loop.target.device == "CPU" else tf.identity
        kernel = apart(tf.transpose(rounded(tf.cast(kernel, tf.float32), loop.target)))

        def step(time: tf.Tensor, later: list) -> tuple:
            now = [apart(tf.gather(one, time)) for one in kept]
            later = [later[0] + tf.gather(grads[-1], time), *later[1:]] if loop.sequences else later
            counted = [tf.where(tf.gather(mask, time), one, 0.0) for one in later] if loop.masked else later
            of_projected, of_recurrent, earlier = loop.cell.backward(now[count:], now[:count], counted)
            through = multiply(of_projected if of_recurrent is None else of_recurrent, kernel, loop.target)
            earlier[0] = through if earlier[0] is None else earlier[0] + through
            if loop.masked:
                earlier = [tf.where(tf.gather(mask, time), *pair) for pair in zip(earlier, later, strict=True)]
            return earlier, [loop.packed(one) for one in (of_projected, of_recurrent) if one is not None]

        of_states, stacked = _scan(step, list(grads[:count]), keras.ops.shape(kept[0])[0], backwards=True)
        return stacked, of_states
