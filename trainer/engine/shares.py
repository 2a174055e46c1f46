"""How the losses of a batch's parts add up to the loss of the whole batch.

A part is one replica's rows of one micro-batch. Keras gives its loss as a mean over its own examples, valid tokens or
sample weights. The whole batch's loss is the mean of those means, each weighted by what it was divided by.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer import private
from trainer.patching import patched


class Share(NamedTuple):
    """Both fields are summed over the parts. The whole is `total / weight`, or `total` where there is no weight."""

    total: Any
    weight: tf.Tensor | None

    def whole(self) -> Any:
        def divide(value: tf.Tensor | None) -> tf.Tensor | None:
            if value is None or self.weight is None:
                return value
            return value * tf.math.divide_no_nan(tf.ones([], value.dtype), tf.cast(self.weight, value.dtype))

        return tf.nest.map_structure(divide, self.total)


def share(value: tf.Tensor, weight: tf.Tensor | None) -> Share:
    return Share(value if weight is None else value * tf.cast(weight, value.dtype), weight)


class Term(NamedTuple):
    """A loss that is no plain mean over examples. The model's total is built from `stand_in`, cut off from `value`."""

    value: tf.Tensor
    stand_in: tf.Tensor
    weight: tf.Tensor | None


class LossSplitter:
    """Takes one part's loss apart into terms that are each divided by one thing. A whole batch's stays as it is."""

    def __init__(self, model: keras.Model, tape: tf.GradientTape, rows: Any, usual_rows: float, whole: bool) -> None:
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
                stack.enter_context(private.reducing_losses(self._intercept))
                for tracker in private.output_loss_trackers(self._model):
                    stack.enter_context(patched(tracker, update_state=self._track_output))
            yield

    def _intercept(self, value: tf.Tensor, sample_weight: Any, mask: Any, reduction: str | None) -> tf.Tensor:
        counted = mask
        if reduction == "mean_with_sample_weight":
            counted = private.masked_weights(sample_weight, mask)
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

    def _track_output(self, value: tf.Tensor, sample_weight: Any = None) -> None:
        weights = [term.weight for term in self._terms if term.stand_in is value and value.shape.rank == 0]
        self.outputs.append(share(tf.reduce_mean(value), weights[0] if weights else self._examples))

    def split(self, loss: tf.Tensor) -> tuple[list[Share], list[tuple[Share, tf.Tensor]]]:
        """Shares of the loss's value, and for each backward pass its target and what to seed that with."""
        slopes = self._tape.gradient(loss, [term.stand_in for term in self._terms]) if self._terms else []
        rest = tf.reduce_mean(loss)
        values, passes = [], []
        for term, slope in zip(self._terms, slopes, strict=True):
            if slope is not None:
                passes.append((Share(term.value, term.weight), share(slope, term.weight).total))
                # Keras reports a loss that is not reduced as its mean over examples, so that stays in the rest.
                if term.value.shape.rank == 0:
                    part = tf.cast(slope * term.value, rest.dtype)
                    values.append(share(part, term.weight))
                    rest -= part
        passes.append((Share(loss, self._examples), share(tf.ones_like(loss), self._examples).total))
        return [*values, share(rest, self._examples)], passes
