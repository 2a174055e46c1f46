"""The Python door."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trainer.errors import BadInput

if TYPE_CHECKING:
    import keras

    from trainer.config.schema import Config

# The model and the call's arguments settle these.
NOT_FOR_FIT = ("model", "data", "optimizer", "schedule", "loss", "metrics")


def start(overrides: Sequence[str] = ()) -> None:
    """Split devices, join other workers or size thread pools. TensorFlow allows that only before a model is built."""
    from trainer.startup import start_tensorflow

    start_tensorflow(_config(overrides))


def fit(
    model: "keras.Model",
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool = True,
    class_weight: dict[int, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
    *,
    overrides: Sequence[str] = (),
) -> "keras.callbacks.History":
    """Train a compiled model in place, as `model.fit` would, with the command line's `overrides`."""
    config = _config(overrides)

    import keras

    from trainer import private
    from trainer.data.keras_inputs import adapted
    from trainer.devices import on_host
    from trainer.engine.loop import Schedule
    from trainer.job import Job
    from trainer.models.assembly import adapt
    from trainer.models.callbacks import configured_callbacks
    from trainer.run import Run
    from trainer.startup import start_tensorflow
    from trainer.storage.run_folder import RunFolder

    if not getattr(model, "compiled", False):
        raise BadInput("The model is not compiled. Call model.compile(optimizer, loss) first.")
    _pin_as_compiled(config, model)
    devices = start_tensorflow(config, model)
    train = config.train
    batch_size = train.batch_size or batch_size
    if validation_split and validation_data is None:
        with on_host():
            (x, y, sample_weight), validation_data = private.split_validation((x, y, sample_weight), validation_split)
    validation = None
    if validation_data is not None:
        parts = zip(("x", "y", "sample_weight"), keras.utils.unpack_x_y_sample_weight(validation_data), strict=True)
        validation = adapted(
            **dict(parts), batch_size=validation_batch_size or batch_size, steps_per_epoch=validation_steps
        )
    data = {"x": x, "y": y, "sample_weight": sample_weight, "class_weight": class_weight}
    shuffle = bool(shuffle) if train.shuffle is None else train.shuffle
    # `train.steps` alone lifts the default of one epoch.
    last_epoch = train.epochs or (None if train.steps and epochs == 1 else epochs)
    adapt(model, config.train)
    job = Job(
        model,
        adapted(**data, shuffle=shuffle, batch_size=batch_size, steps_per_epoch=steps_per_epoch),
        validation,
        Schedule(last_epoch, train.steps, steps_per_epoch, validation_steps, validation_freq),
        callbacks=[
            *keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or []),
            *configured_callbacks(config),
        ],
        initial_epoch=initial_epoch,
    )
    folder = RunFolder(config.run_dir) if config.run_dir else None
    if folder and devices.is_chief:
        # A script has no `resume` command, so it may change what that command may.
        folder.claim(config, resuming=True)
    try:
        return Run(config, devices, folder, 1 if verbose == "auto" else int(verbose)).train(lambda: job)
    finally:
        if folder:
            folder.release()


def _config(overrides: Sequence[str]) -> "Config":
    from trainer.config.loading import compose
    from trainer.config.schema import Config

    if isinstance(overrides, str):
        raise BadInput(f'overrides must be a list, such as ["{overrides}"].')
    config, default = compose(overrides, "fit"), compose([], "fit")
    for key in NOT_FOR_FIT:
        if getattr(config, key) != getattr(default, key):
            raise BadInput(
                f"trainer.fit takes its {key} from the compiled model and its arguments. Drop that override."
            )
        setattr(config, key, getattr(Config(), key))
    if config.distribute.local_workers:
        raise BadInput("distribute.local_workers works on the command line. Start each worker with its own TF_CONFIG.")
    return config


def _pin_as_compiled(config: "Config", model: "keras.Model") -> None:
    compile = config.compile
    if model.run_eagerly and compile.run_eagerly is None and not (compile.jit_compile or compile.xla_reach):
        compile.run_eagerly = True
    if model.steps_per_execution > 1 and compile.steps_per_execution is None:
        compile.steps_per_execution = model.steps_per_execution
