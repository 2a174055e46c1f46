"""How long a run is: by the config, by the arguments of `trainer.fit`, and by the data."""

import math
from collections.abc import Sequence
from dataclasses import replace

from trainer.config.schema import Train
from trainer.engine.progress import RunLength
from trainer.errors import BadInput

DEFAULT_EPOCHS = 20
TABLE_STEPS, TABLE_PATIENCE_STEPS, MAX_TABLE_EPOCHS = 1000, 100, 100


def settled(train: Train, called_with: RunLength | None = None) -> RunLength:
    """The config wins over a call's arguments. `train.steps` alone lifts the default number of epochs."""
    asked, default = (called_with, 1) if called_with else (RunLength(DEFAULT_EPOCHS), DEFAULT_EPOCHS)
    epochs = train.epochs or (None if train.steps and asked.epochs == default else asked.epochs)
    return replace(asked, epochs=epochs, steps=train.steps)


def for_table(train: Train, steps_per_pass: int) -> Train:
    """A small table's epochs are a few steps each, so by default it gets more, until they stop helping."""
    if train.epochs or train.steps or steps_per_pass * DEFAULT_EPOCHS >= TABLE_STEPS:
        return train
    patience = max(math.ceil(TABLE_PATIENCE_STEPS / steps_per_pass), DEFAULT_EPOCHS // 2)
    epochs = min(math.ceil(TABLE_STEPS / steps_per_pass), MAX_TABLE_EPOCHS)
    return replace(
        train, epochs=epochs, patience=min(patience, epochs // 4) if train.patience is None else train.patience
    )


def amended(train: Train, overrides: Sequence[str]) -> Train:
    """On resuming, a new length takes the place of the old one, whichever key gave that."""
    given = {override.partition("=")[0] for override in overrides} & {"train.epochs", "train.steps"}
    if given == {"train.epochs"}:
        return replace(train, steps=None)
    return replace(train, epochs=None) if given == {"train.steps"} else train


def fitted(length: RunLength, endless: bool) -> RunLength:
    if endless and length.steps_per_epoch is None:
        if length.steps is None:
            raise BadInput("The data never ends, so an epoch has no length. Set steps_per_epoch or train.steps.")
        length = replace(length, steps_per_epoch=length.steps)
    return length


def check_validation_ends(length: RunLength, endless: bool) -> None:
    if endless and length.validation_steps is None:
        raise BadInput("The validation data never ends. Set validation_steps.")
