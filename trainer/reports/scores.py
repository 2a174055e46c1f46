"""How good a model is: beside a constant guess, and class by class."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainer.aliases import Record
from trainer.reports import text

MAX_CONFUSED = 30  # classes in a confusion matrix
type Grid = tuple[list[str], list[list[object]]]  # columns and rows


@dataclass
class Scores:
    """A model's answer for each example, and the right one. With `classes`, both are numbers of classes."""

    targets: np.ndarray
    predictions: np.ndarray
    weights: np.ndarray  # of the examples
    classes: list[str] | None = None
    log_loss: np.ndarray | None = None  # of each example

    @functools.cached_property
    def _shares(self) -> np.ndarray:
        return np.bincount(self.targets, self.weights) / self.weights.sum()

    @functools.cached_property
    def _constant(self) -> np.ndarray:
        """The best one on these examples."""
        return np.asarray(self._shares.argmax() if self.classes else np.median(self.targets, 0))

    def _each(self, predictions: np.ndarray) -> np.ndarray:
        return 1.0 * (predictions == self.targets) if self.classes else np.abs(predictions - self.targets).mean(1)

    def _is_clearly_above_zero(self, gains: np.ndarray) -> bool:
        """By two standard errors."""
        mean = np.average(gains, weights=self.weights)
        return bool(mean > 2 * np.linalg.norm((gains - mean) * self.weights) / self.weights.sum())

    def record(self) -> Record:
        model, constant = self._each(self.predictions), self._each(self._constant)
        return {
            "metric": "weighted " * bool(np.ptp(self.weights)) + ("accuracy" if self.classes else "mae"),
            "model": float(np.average(model, weights=self.weights)),
            "constant": float(np.average(constant, weights=self.weights)),
            "examples": len(self.targets),
            "beats_constant": self._is_clearly_above_zero(model - constant if self.classes else constant - model),
        }

    def verdict(self) -> Iterator[str]:
        found = self.record()
        model, constant = (text.number(found[name]) for name in ("model", "constant"))
        guess = (
            self.classes[self._constant] if self.classes else ", ".join(map(text.number, self._constant[:3].tolist()))
        )
        yield (
            f"score    {found['metric']} {model} on {found['examples']:,} validation examples; "
            f"a constant guess ({guess}) gets {constant}"
        )
        if found["beats_constant"]:
            return
        is_ahead = found["model"] > found["constant"] if self.classes else found["model"] < found["constant"]
        advice = "Check the data and the target, or train longer."
        if self.log_loss is not None:
            by_shares = -np.log(np.maximum(self._shares[self.targets], 1e-7))
            if self._is_clearly_above_zero(by_shares - self.log_loss):
                advice = "Its probabilities do tell the classes apart, so use those, or weight the rare classes up."
        by_chance = f", as far as {found['examples']:,} examples can show" * is_ahead
        yield f"note     The model is no better than a constant guess{by_chance}. {advice}"

    def by_class(self) -> dict[str, Grid]:
        """Tables by their titles."""
        if not self.classes:
            return {}
        count = functools.partial(np.bincount, minlength=len(self.classes))
        real, said = count(self.targets), count(self.predictions)
        right = count(self.targets[self.targets == self.predictions])

        def ratio(part: int, whole: int) -> float | None:
            return float(part / whole) if whole else None

        scores: list[list[object]] = [
            [
                name,
                int(real[n]),
                ratio(right[n], said[n]),
                ratio(right[n], real[n]),
                ratio(2 * right[n], real[n] + said[n]),
            ]
            for n, name in enumerate(self.classes)
        ]
        shown = np.sort(np.argsort(2 * right - real - said, kind="stable")[:MAX_CONFUSED])
        matrix = [[self.classes[n], *count(self.predictions[self.targets == n])[shown].tolist()] for n in shown]
        some = f" of the {MAX_CONFUSED} most confused classes" * (len(shown) < len(self.classes))
        return {
            "per-class scores": (["class", "examples", "precision", "recall", "F1"], scores),
            f"confusion matrix{some}": (["true class", *(f"as {self.classes[n]}" for n in shown)], matrix),
        }


def overfitting(history: dict[str, list], kept_epoch: int | None) -> Iterator[str]:
    """`kept_epoch` counts from 0, and is the one whose weights the model was given back."""
    train, held_out = (np.array(history.get(name, []), float) for name in ("loss", "val_loss"))
    if len(train) != len(held_out) or len(train) < 2 or not np.isfinite(held_out).all():
        return
    best = int(held_out.argmin())
    # A loss near zero wanders by large factors, so the rise must also count beside where the loss began.
    rise = held_out[-1] - held_out[best]
    if rise > max(0.05 * abs(held_out[best]), 0.02 * abs(held_out[0])) and train[-1] < train[best]:
        losses = f"val_loss rose from {text.number(held_out[best])} to {text.number(held_out[-1])} while loss fell"
        if kept_epoch is None:
            yield f"note     The model has overfitted: {losses}. train.keep_best=true ends with the best epoch."
        else:
            yield f"note     Later epochs overfitted, and are not kept: {losses}."
