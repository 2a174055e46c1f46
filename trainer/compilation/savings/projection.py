"""The sparse cross-entropy of a projection to classes, and its gradients, from the logits of a few rows at a time."""

from dataclasses import dataclass
from typing import NamedTuple

import keras
import tensorflow as tf

from trainer.compilation.chunks import Chunk, over_chunks
from trainer.compilation.rewrites import products
from trainer.compilation.rewrites.base import Target, with_gradient
from trainer.compilation.rewrites.on_kernels import loss
from trainer.compilation.rewrites.on_kernels.shortcuts import replace
from trainer.compilation.savings.early_values import detach
from trainer.kernels import bridge

CHUNK_BYTES = 32 * 2**20  # of logits
# Each chunk reads the whole kernel and adds to its gradient, which with fewer rows takes longer than its products.
LEAST_ROWS = 256


class Scored(NamedTuple):
    """One pass over all rows."""

    losses: tf.Tensor
    best: tf.Tensor
    gradients: list[tf.Tensor]  # of the rows, and then of the weights if they train


@dataclass
class Projection:
    """A call of a layer that may be the head."""

    layer: keras.Layer
    target: Target
    x: tf.Tensor
    logits: tf.Tensor
    best: tf.Tensor | None = None  # each row's likeliest class, once the loss has been taken

    @property
    def is_tied(self) -> bool:
        """Then the kernel has a row for each class."""
        return getattr(self.layer, "tie_weights", False)

    @property
    def trains(self) -> bool:
        return any(weight.trainable for weight in self.layer.weights)

    @property
    def cap(self) -> float | None:
        return getattr(self.layer, "logit_soft_cap", None)

    @property
    def most_rows(self) -> int:
        return max(CHUNK_BYTES // (4 * self.logits.shape[-1]), LEAST_ROWS)

    def losses(self, labels: tf.Tensor) -> tf.Tensor:
        shape = keras.ops.shape(self.x)[:-1]
        x = tf.cast(tf.reshape(self.x, [-1, self.x.shape[-1]]), self.logits.dtype)
        # XLA and a GPU check nothing. The step checks a lookup such as this for them, but only outside loops.
        labels = tf.gather(tf.range(self.logits.shape[-1], dtype=tf.int64), tf.reshape(labels, [-1]), name="labels")
        score, values = self._on_kernel if self.target.has_kernel_for(x) else self._in_a_loop, []

        def forward(x: tf.Tensor, *weights: tf.Tensor) -> tuple:
            scored = score(x, list(weights), labels, None)
            values.append(scored.best)
            return scored.losses, ()

        def backward(x: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor | None]:
            *weights, grad = rest
            # In a mean or a weighted sum, how much a row counts does not depend on its loss. Then this pass can go
            # first and give the losses too, and the forward one is pruned.
            is_enough = bool(values) and detach(grad, values, [labels, tf.cast(labels, tf.float32)])
            scored = score(x, weights, labels, grad)
            if is_enough:
                replace(values.pop(), scored.losses)
                replace(values.pop(), scored.best)
            return [*scored.gradients, *[None] * len(weights)][: 1 + len(weights)]

        def plain(x: tf.Tensor, *weights: tf.Tensor) -> tf.Tensor:
            return loss.stock(labels, self._project(x, *weights))

        values.append(losses := with_gradient(forward, backward, plain, x, *self._weights()))
        self.best = tf.reshape(values[0], shape)
        return tf.reshape(losses, shape)

    def _weights(self) -> list[tf.Tensor]:
        """The kernel, and the bias if there is one."""
        layer = self.layer
        if isinstance(layer, keras.layers.Dense):
            found = [layer.kernel, *[layer.bias] * layer.use_bias]
        else:
            found = [layer.embeddings if self.is_tied else layer.reverse_embeddings]
        return [tf.cast(tf.convert_to_tensor(weight), self.logits.dtype) for weight in found]

    def _project(self, rows: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None = None) -> tf.Tensor:
        if self.is_tied:
            logits = tf.matmul(rows, kernel, transpose_b=True)
        else:
            logits = products.project(rows, kernel, bias, self.target)
        return tf.cast(logits if self.cap is None else tf.tanh(logits / self.cap) * self.cap, tf.float32)

    def _in_a_loop(self, x: tf.Tensor, weights: list[tf.Tensor], labels: tf.Tensor, grad: tf.Tensor | None) -> Scored:
        summed = weights if self.trains and grad is not None else []
        cross_entropy = loss.of_checked_labels if self.target.kernels else loss.stock

        def turn(chunk: Chunk) -> tuple:
            inputs = [tf.gather(x, chunk.places), *map(tf.identity, weights)]
            with tf.GradientTape() as tape:
                tape.watch(sources := inputs[: 1 + len(summed)])
                losses = cross_entropy(tf.gather(labels, chunk.places), logits := self._project(*inputs))
            if grad is None:
                return [losses, tf.argmax(logits, -1)], []
            rows_grad, *terms = tape.gradient(
                losses, sources, tf.where(chunk.is_real, tf.gather(grad, chunk.places), 0.0)
            )
            return [losses, tf.argmax(logits, -1), rows_grad], terms

        dtypes = [tf.float32, tf.int64, *[x.dtype] * (grad is not None)]
        (losses, best, *x_grad), sums = over_chunks(turn, keras.ops.shape(x)[0], self.most_rows, dtypes, summed)
        return Scored(losses, best, x_grad + sums)

    def _on_kernel(self, x: tf.Tensor, weights: list[tf.Tensor], labels: tf.Tensor, grad: tf.Tensor | None) -> Scored:
        by_class = tf.identity if self.is_tied else tf.transpose
        kernel, bias, trains = by_class(weights[0]), [*weights, None][1], self.trains and grad is not None
        sizes = {"grad_rows": 0 if grad is None else keras.ops.shape(x)[0], "grad_c": kernel.shape[0] * trains}
        losses, best, x_grad, kernel_grad, bias_grad = bridge.op("head", "head")(
            x,
            kernel,
            bias,
            self.cap,
            labels,
            grad,
            most_rows=self.most_rows,
            pairs=self.target.bfloat16_products,
            **sizes,
        )
        return Scored(losses, best, [x_grad, *[by_class(kernel_grad), bias_grad][: len(weights) * trains]])
