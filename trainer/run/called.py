"""The job that a call of `trainer.fit` describes."""

import keras

from trainer.aliases import UserData
from trainer.config.schema import Compile, Config
from trainer.data.keras_inputs import adapted
from trainer.devices import on_host
from trainer.engine.progress import RunLength
from trainer.internals import keras_private
from trainer.models.assembly import adapt
from trainer.models.callbacks import configured_callbacks
from trainer.run import lengths
from trainer.run.job import Job

DATA = ("x", "y", "sample_weight")


def job_of(config: Config, model: keras.Model, call: dict[str, UserData]) -> Job:
    """`call` has the arguments of `Model.fit`, by name."""
    train = config.train
    batch_size = train.batch_size or call["batch_size"]
    data, held_out = [call[name] for name in DATA], call["validation_data"]
    if call["validation_split"] and held_out is None:
        with on_host():
            data, held_out = keras_private.split_validation(tuple(data), call["validation_split"])
    batches = adapted(
        **dict(zip(DATA, data, strict=True)),
        shuffle=bool(call["shuffle"]) if train.shuffle is None else train.shuffle,
        class_weight=call["class_weight"],
        batch_size=batch_size,
        steps_per_epoch=call["steps_per_epoch"],
    )
    validation = None
    if held_out is not None:
        validation = adapted(
            **dict(zip(DATA, keras.utils.unpack_x_y_sample_weight(held_out), strict=True)),
            batch_size=call["validation_batch_size"] or batch_size,
            steps_per_epoch=call["validation_steps"],
        )
    adapt(model, train)
    asked = RunLength(call["epochs"], None, call["steps_per_epoch"], call["validation_steps"], call["validation_freq"])
    given = keras.tree.flatten(getattr(call["callbacks"], "callbacks", call["callbacks"]) or [])
    callbacks = [*given, *configured_callbacks(config)]
    return Job(model, batches, validation, lengths.settled(train, asked), callbacks, call["initial_epoch"])


def pin_as_compiled(asked: Compile, model: keras.Model) -> None:
    """What `model.compile` was told holds, where the overrides leave it open."""
    if model.run_eagerly and asked.run_eagerly is None and not (asked.jit_compile or asked.xla_reach):
        asked.run_eagerly = True
    if model.steps_per_execution > 1 and asked.steps_per_execution is None:
        asked.steps_per_execution = model.steps_per_execution
