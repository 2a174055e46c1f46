"""The job that a config describes: its data, and a compiled model that fits it."""

import math
from dataclasses import asdict

import keras

from trainer.config.schema import Config
from trainer.data import loading
from trainer.data.batches import some_inputs, steps_per_pass
from trainer.devices import Devices
from trainer.engine.progress import RunLength
from trainer.errors import BadInput
from trainer.models import assembly
from trainer.models.callbacks import configured_callbacks
from trainer.models.optimizer_and_loss import compile_model
from trainer.run import lengths
from trainer.run.job import Job


def job_of(config: Config, devices: Devices) -> Job:
    train = config.train
    if config.seed is not None:
        keras.utils.set_random_seed(config.seed)
    examples = loading.load(config, devices=devices)
    description = examples.description
    model = assembly.build(config, description)
    examples = loading.for_model(examples, model)
    batches = loading.batched(examples, examples.train, train.batch_size, train.shuffle is not False, devices)
    validation = None
    if examples.validation is not None:
        validation = loading.batched(examples, examples.validation, train.batch_size, False, devices)
    elif (train.patience is not None or train.keep_best) and train.monitor.startswith("val_"):
        raise BadInput(f"There is no validation data for train.monitor={train.monitor}. Set train.monitor=loss.")

    length = lengths.settled(train)
    updates = _updates(config, length, steps_per_pass(batches, devices))
    y_pred = assembly.check_fit(model, description, some_inputs(batches)) if description else None
    assembly.adapt(model, train)
    compile_model(model, config, description, y_pred, updates)
    record = asdict(description) if description else None
    return Job(model, batches, validation, length, configured_callbacks(config), data_record=record)


def _updates(config: Config, length: RunLength, per_epoch: int | None) -> int | None:
    """How many updates the run will make. An epoch's last update may have fewer batches than the others."""
    batches = config.train.accumulation_steps or config.optimizer.get("gradient_accumulation_steps") or 1
    steps = length.planned_steps(per_epoch)
    if not (steps and per_epoch):
        return steps and math.ceil(steps / batches)
    return steps // per_epoch * math.ceil(per_epoch / batches) + math.ceil(steps % per_epoch / batches)
