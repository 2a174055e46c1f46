"""The job that a call of `trainer.fit` describes."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from trainer.aliases import UserData
from trainer.config.schema import Compile, Config
from trainer.data.batches import Batches
from trainer.data.keras_inputs import adapted
from trainer.devices import on_host
from trainer.engine.evaluation import Score, Validation
from trainer.engine.progress import Logs, RunLength
from trainer.errors import BadInput
from trainer.internals import keras_private
from trainer.models.assembly import adapt
from trainer.models.callbacks import configured_callbacks
from trainer.models.hooks import has_own, runs_users_code
from trainer.run import lengths
from trainer.run.job import Job

DATA = ("x", "y", "sample_weight")


def job_of(config: Config, model: keras.Model, call: dict[str, UserData]) -> Job:
    """`call` has the arguments of `Model.fit`, by name, as `arguments.settled` leaves them."""
    train = config.train
    _refuse_own_functions(model)
    batch_size = train.batch_size or call["batch_size"]
    data, held_out = [call[name] for name in DATA], call["validation_data"]
    if call["validation_split"] and held_out is None:
        with on_host():
            data, held_out = keras_private.split_validation(tuple(data), call["validation_split"])
    batches = adapted(
        **dict(zip(DATA, data, strict=True)),
        shuffle=call["shuffle"] if train.shuffle is None else train.shuffle,
        class_weight=call["class_weight"],
        batch_size=batch_size,
        steps_per_epoch=call["steps_per_epoch"],
    )
    adapt(model, train)
    asked = RunLength(call["epochs"], None, call["steps_per_epoch"], call["validation_steps"], call["validation_freq"])
    given = (
        call["callbacks"].callbacks if type(call["callbacks"]) is keras.callbacks.CallbackList else call["callbacks"]
    )
    callbacks = [*keras.tree.flatten(given or []), *configured_callbacks(config)]
    job = Job(model, batches, None, lengths.settled(train, asked), callbacks, call["initial_epoch"])
    if held_out is not None:
        arguments = dict(zip(DATA, keras.utils.unpack_x_y_sample_weight(held_out), strict=True))
        arguments |= {"batch_size": call["validation_batch_size"] or batch_size, "steps": call["validation_steps"]}
        _add_validation(job, arguments)
    return job


def _refuse_own_functions(model: keras.Model) -> None:
    for method in ("make_train_function", "make_test_function"):
        if has_own(model, method):
            raise BadInput(
                f"The model has its own {method}, which our compiled loop would bypass. "
                "Move that work into train_step or test_step, or use model.fit."
            )


def _held_out(x: UserData = None, steps: int | None = None, **arguments: UserData) -> Batches:
    return adapted(x, steps_per_epoch=steps, **arguments)


def _add_validation(job: Job, arguments: dict[str, UserData]) -> None:
    read = functools.partial(_held_out, **arguments)
    x = arguments["x"]
    if not keras_private.is_stock(job.model, "evaluate"):
        job.reread_validation, job.evaluate = read, functools.partial(_through_own_evaluate, job.model, arguments)
    elif isinstance(x, tf.data.Dataset):
        job.validation = read()
    elif keras.tree.is_nested(x) or hasattr(x, "shape"):
        # Read now, so that a fault shows before training. Keras would see what a hook writes before it validates.
        job.validation = read()
        job.reread_validation = read if any(map(runs_users_code, job.callbacks)) else None
    else:
        job.reread_validation = read


def _through_own_evaluate(
    model: keras.Model, arguments: dict[str, UserData], validation: Validation, score: Score
) -> Logs:
    """As `Model.fit` calls it. Where it hands on to Keras's `evaluate`, we score."""
    ours = keras.callbacks.CallbackList()

    def replace(body: Callable) -> Callable:
        def evaluate(owner: keras.Model, *given: Any, **named: Any) -> Any:
            same_data, asked = keras_private.evaluate_arguments(owner, given, named)
            if owner is not model or asked["callbacks"] is not ours:
                return body(owner, **asked)
            if same_data:
                logs = score(validation.feed, validation.max_steps)
            else:
                batches = _held_out(**{name: asked[name] for name in arguments})
                logs = score(validation.feed_for(batches), asked["steps"])
            return logs if asked["return_dict"] else keras_private.metrics_as_list(model, logs)

        return evaluate

    with keras_private.body_replaced("evaluate", replace):
        return model.evaluate(**arguments, callbacks=ours, return_dict=True, **{keras_private.SAME_DATA: True})


def pin_as_compiled(asked: Compile, model: keras.Model) -> None:
    """What `model.compile` was told holds, where the overrides leave it open."""
    if model.run_eagerly and asked.run_eagerly is None and not (asked.jit_compile or asked.xla_reach):
        asked.run_eagerly = True
    if model.steps_per_execution > 1 and asked.steps_per_execution is None:
        asked.steps_per_execution = model.steps_per_execution
