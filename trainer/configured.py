"""The job that a config describes: its data, and a compiled model that fits it."""

import math
from dataclasses import asdict

import keras

from trainer.config.schema import DEFAULT_EPOCHS, Config
from trainer.data import loading
from trainer.engine.loop import Schedule
from trainer.errors import BadInput
from trainer.job import Job
from trainer.models import assembly
from trainer.models.callbacks import configured_callbacks
from trainer.models.compiling import compile_model


def job_of(config: Config) -> Job:
    train = config.train
    if config.seed is not None:
        keras.utils.set_random_seed(config.seed)
    examples = loading.load(config)
    description, shuffle = examples.description, train.shuffle is not False
    data = loading.fit_arguments(examples.train, train.batch_size, shuffle)
    validation = None
    if examples.validation is not None:
        validation = loading.fit_arguments(examples.validation, train.batch_size, shuffle=False)
    elif (train.patience is not None or train.keep_best) and train.monitor.startswith("val_"):
        raise BadInput(f"There is no validation data for train.monitor={train.monitor}. Set train.monitor=loss.")

    model = assembly.build(config, description)
    y_pred = assembly.check_fit(model, description, loading.some_inputs(data)) if description else None
    assembly.adapt(model, train)
    schedule = Schedule(train.epochs or (None if train.steps else DEFAULT_EPOCHS), train.steps)
    compile_model(model, config, description, y_pred, _updates(config, schedule, loading.steps_per_pass(data)))
    record = asdict(description) if description else None
    return Job(model, data, validation, schedule, shuffle, configured_callbacks(config), data_record=record)


def _updates(config: Config, schedule: Schedule, per_epoch: int | None) -> int | None:
    """How many updates the run will make. An epoch's last update may have fewer batches than the others."""
    batches = config.train.accumulation_steps or config.optimizer.get("gradient_accumulation_steps") or 1
    steps = schedule.planned_steps(per_epoch)
    if not (steps and per_epoch):
        return steps and math.ceil(steps / batches)
    return steps // per_epoch * math.ceil(per_epoch / batches) + math.ceil(steps % per_epoch / batches)
