"""The Python door."""

# Keras loads late, and `help(trainer.fit)` or `inspect.signature` would fail on its name.
from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from trainer.aliases import UserData
from trainer.errors import BadInput

if TYPE_CHECKING:
    import keras

    from trainer.config.schema import Config

# The model and the call's arguments settle these.
NOT_FOR_FIT = ("model", "data", "optimizer", "schedule", "loss", "metrics")
ONLY_THEIR_KEY = ("compile", "distribute", "train.", "checkpoint.", "profile.", "run_dir=", "seed=", "deterministic=")


def start(overrides: Sequence[str] = ()) -> None:
    """Split devices, join other workers or size thread pools. TensorFlow allows that only before a model is built."""
    from trainer.run.startup import start_tensorflow

    start_tensorflow(_config(overrides))


def _under_the_model_s_own_fit[Function: Callable](train: Function) -> Function:
    """A model's own `fit` gets just the arguments that were given, and we train once it hands on to Keras's."""

    @functools.wraps(train)
    def fit(*arguments: Any, overrides: Sequence[str] = (), **named: Any) -> Any:
        from trainer.run import intercepting

        model, *rest = arguments or [named.pop("model")]
        ours = functools.partial(train, overrides=overrides)
        if not intercepting.must_go_through_own_fit(model):
            return ours(model, *rest, **named)
        _config(overrides)
        with intercepting.fit_replaced(ours, only=model):
            return model.fit(*rest, **named)

    return cast(Function, fit)


@_under_the_model_s_own_fit
def fit(
    model: keras.Model,
    x: UserData = None,
    y: UserData = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: UserData = None,
    shuffle: bool = True,
    class_weight: dict[int, float] | None = None,
    sample_weight: UserData = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
    *,
    overrides: Sequence[str] = (),
) -> keras.callbacks.History:
    """Train a compiled model in place, as `model.fit` would, with the command line's `overrides`."""
    call = {name: value for name, value in locals().items() if name not in ("model", "overrides")}
    from trainer.run.launching import train_called

    return train_called(_config(overrides), model, call)


@contextmanager
def enabled(overrides: Sequence[str] = ()) -> Iterator[None]:
    """Inside it, `model.fit` is `trainer.fit` with these overrides, for libraries that call `fit` themselves."""
    from trainer.run import intercepting

    _config(overrides)
    with intercepting.fit_replaced(functools.partial(inspect.unwrap(fit), overrides=overrides)):
        yield


def _config(overrides: Sequence[str]) -> Config:
    from trainer.config.schema import Compile, Config

    if isinstance(overrides, str):
        raise BadInput(f'overrides must be a list, such as ["{overrides}"].')
    if not overrides:
        # What conf/fit.yaml comes to, without the third of a second that Hydra takes to say so.
        return Config(compile=Compile(measure=True))
    from trainer.config.loading import compose

    config = compose(overrides, "fit")
    touches_others = any(not override.startswith(ONLY_THEIR_KEY) for override in overrides)
    default = compose([], "fit") if touches_others else config
    for key in NOT_FOR_FIT:
        if getattr(config, key) != getattr(default, key):
            raise BadInput(
                f"trainer.fit takes its {key} from the compiled model and its arguments. Drop that override."
            )
        setattr(config, key, getattr(Config(), key))
    if config.distribute.local_workers:
        raise BadInput("distribute.local_workers works on the command line. Start each worker with its own TF_CONFIG.")
    return config
