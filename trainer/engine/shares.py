"""How the losses of a batch's parts add up to the loss of the whole batch.

A part is one replica's rows of one micro-batch. Keras gives its loss as a mean over its own examples, valid tokens or
sample weights. The whole batch's loss is the mean of those means, each weighted by what it was divided by.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.internals import keras_private
from trainer.internals.patching import patched

# Slices for an embedding, and None for a weight that is not used.
type Gradient = tf.Tensor | tf.IndexedSlices | None


class Share(NamedTuple):
    """Both fields are summed over the parts. The whole is `total / weight`, or `total` where there is no weight."""

    total: Any
    weight: tf.Tensor | None

    def whole(self) -> Nest:
        if self.weight is None:
            return self.total
        return tf.nest.map_structure(lambda one: scaled(one, tf.math.reciprocal_no_nan(self.weight)), self.total)


def scaled(value: Gradient, factor: tf.Tensor | float) -> Gradient:
    return None if value is None else tf.math.scalar_mul(tf.cast(factor, value.dtype), value)


def shaped_like(gradient: Gradient, weight: keras.Variable) -> Gradient:
    """With the static shape that packing and XLA need."""
    if isinstance(gradient, tf.IndexedSlices):
        values = tf.reshape(gradient.values, [-1, *weight.shape[1:]])
        return tf.IndexedSlices(values, gradient.indices, tf.constant(weight.shape.as_list()))
    return None if gradient is None else tf.reshape(gradient, weight.shape)


def add_gradients(terms: tuple, weight: keras.Variable) -> Gradient:
    found: list[Any] = [shaped_like(term, weight) for term in terms if term is not None]
    if found and all(isinstance(term, tf.IndexedSlices) for term in found):
        return tf.IndexedSlices(tf.add_n([term.values for term in found]), found[0].indices, found[0].dense_shape)
    return tf.add_n(found) if found else None


def share(value: tf.Tensor, weight: tf.Tensor | None) -> Share:
    return Share(value if weight is None else value * tf.cast(weight, value.dtype), weight)


class Term(NamedTuple):
    """A loss that is no plain mean over examples. The model's total is built from `stand_in`, cut off from `value`."""

    value: tf.Tensor
    stand_in: tf.Tensor
    weight: tf.Tensor | None


class LossSplitter:
    """Takes one part's loss apart into terms that are each divided by one thing. A whole batch's stays as it is."""

    def __init__(
        self, model: keras.Model, tape: tf.GradientTape, rows: tf.Tensor | int, usual_rows: float, whole: bool
    ) -> None:
        self._model, self._tape = model, tape
        # Weights are kept near 1, so that float16 gradients keep the range they have on one device.
        self._usual_rows = usual_rows
        self._examples = None if whole else tf.cast(rows, tf.float32) / usual_rows
        self._terms: list[Term] = []
        self.outputs: list[Share] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._examples is not None:
                stack.enter_context(keras_private.reducing_losses(self._intercept))
                for tracker in keras_private.output_loss_trackers(self._model):
                    stack.enter_context(patched(tracker, update_state=self._track_output))
            yield

    def _intercept(
        self, value: tf.Tensor, sample_weight: Nest, mask: tf.Tensor | None, reduction: str | None
    ) -> tf.Tensor:
        counted = mask
        if reduction == "mean_with_sample_weight":
            counted = keras_private.masked_weights(sample_weight, mask)
        if reduction in ("sum", "none", None):
            weight = None
        elif counted is None:
            return value
        else:
            counted = tf.cast(counted, tf.float32)
            weight = tf.reduce_sum(counted) / (self._usual_rows * (counted.shape[1:].num_elements() or 1))
        stand_in = tf.stop_gradient(value)
        self._tape.watch(stand_in)
        self._terms.append(Term(value, stand_in, weight))
        return stand_in

    def _track_output(self, value: tf.Tensor, sample_weight: Nest = None) -> None:
        weights = [term.weight for term in self._terms if term.stand_in is value and value.shape.rank == 0]
        self.outputs.append(share(tf.reduce_mean(value), weights[0] if weights else self._examples))

    def split(self, loss: tf.Tensor) -> tuple[list[Share], list[tuple[Share, tf.Tensor]]]:
        """Shares of the loss's value, and for each backward pass its target and what to seed that with."""
        grads = self._tape.gradient(loss, [term.stand_in for term in self._terms]) if self._terms else []
        rest = tf.reduce_mean(loss)
        values, passes = [], []
        for term, grad in zip(self._terms, grads, strict=True):
            if grad is not None:
                passes.append((Share(term.value, term.weight), share(grad, term.weight).total))
                # Keras reports a loss that is not reduced as its mean over examples, so that stays in the rest.
                if term.value.shape.rank == 0:
                    part = tf.cast(grad * term.value, rest.dtype)
                    values.append(share(part, term.weight))
                    rest -= part
        passes.append((Share(loss, self._examples), share(tf.ones_like(loss), self._examples).total))
        return [*values, share(rest, self._examples)], passes

    def gradients(self, passes: list[tuple[Share, tf.Tensor]], scale: tf.Tensor | float) -> list[Share]:
        weights = self._model.trainable_weights

        def backward(own: int, others: list[int]) -> list[Gradient]:
            targets = sorted({own, *others})
            seeds = [scaled(passes[number][1], scale if number == own else 0.0) for number in targets]
            found = self._tape.gradient([passes[number][0].total for number in targets], weights, seeds)
            return [shaped_like(*pair) for pair in zip(found, weights, strict=True)]

        found = [backward(number, []) for number in range(len(passes))]
        sparse = [number for number, one in enumerate(found) if any(isinstance(g, tf.IndexedSlices) for g in one)]
        if len(sparse) > 1:
            # Their slices must line up, to be added token by token, so each pass runs through all of their terms.
            found = [backward(number, sparse) if number in sparse else one for number, one in enumerate(found)]
        return [Share(one, target.weight) for one, (target, _) in zip(found, passes, strict=True)]
