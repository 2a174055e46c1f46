"""Learning-rate schedules that span the run. They return Keras's own classes, which a saved model can name."""

from keras.optimizers import schedules

from trainer.errors import BadInput


def _known(updates: int | None) -> int:
    if not updates:
        raise BadInput("The schedule needs the run's length, and the data does not tell it. Set train.steps.")
    return updates


def cosine(
    learning_rate: float, updates: int | None, warmup_fraction: float, final_fraction: float
) -> schedules.LearningRateSchedule:
    warmup = int(_known(updates) * warmup_fraction)
    return schedules.CosineDecay(
        0.0 if warmup else learning_rate,
        _known(updates) - warmup,
        final_fraction,
        warmup_target=learning_rate if warmup else None,
        warmup_steps=warmup,
    )


def linear(learning_rate: float, updates: int | None, final_fraction: float) -> schedules.LearningRateSchedule:
    return schedules.PolynomialDecay(learning_rate, _known(updates), learning_rate * final_fraction)


def exponential(learning_rate: float, updates: int | None, final_fraction: float) -> schedules.LearningRateSchedule:
    return schedules.ExponentialDecay(learning_rate, _known(updates), final_fraction)
