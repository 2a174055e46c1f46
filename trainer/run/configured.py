"""The job that a config describes: its data, and a compiled model that fits it."""

import math
from dataclasses import replace

import keras

from trainer.config.schema import Config
from trainer.data import loading
from trainer.data.batches import some_inputs, steps_per_pass
from trainer.data.examples import Description, Examples
from trainer.devices import Devices
from trainer.engine.progress import RunLength
from trainer.errors import BadInput
from trainer.models import assembly
from trainer.models.callbacks import configured_callbacks
from trainer.models.optimizer_and_loss import compile_model
from trainer.run import lengths
from trainer.run.data_lines import data_lines
from trainer.run.job import Job
from trainer.storage.run_folder import RunFolder

REVISED_READERS = ("trainer.data.arrays.npz", "trainer.data.text.text_file")  # each tells an earlier run by its record


def job_of(config: Config, devices: Devices) -> Job:
    train = config.train
    if config.seed is not None:
        keras.utils.set_random_seed(config.seed)
    examples = _examples(config, devices)
    description = examples.description
    model = assembly.build(config, description)
    examples = loading.for_model(examples, model)
    batches = loading.batched(examples, examples.train, train.batch_size, train.shuffle is not False, devices)
    validation = None
    if examples.validation is not None:
        validation = loading.batched(examples, examples.validation, train.batch_size, False, devices)
    elif (train.patience is not None or train.keep_best) and train.monitor.startswith("val_"):
        raise BadInput(f"There is no validation data for train.monitor={train.monitor}. Set train.monitor=loss.")

    per_pass = steps_per_pass(batches, devices)
    if description and description.has_table_defaults and validation and train.keep_best is not False:
        train = replace(lengths.for_table(train, per_pass or 1), keep_best=True)
    length = lengths.settled(train)
    updates = _updates(config, length, per_pass)
    y_pred = assembly.check_fit(model, description, some_inputs(batches)) if description else None
    assembly.adapt(model, train)
    compile_model(model, config, description, y_pred, updates)
    callbacks = configured_callbacks(replace(config, train=train))
    return Job(model, batches, validation, length, callbacks, description=description, data_lines=data_lines(examples))


def _examples(config: Config, devices: Devices) -> Examples:
    """A run of an earlier release goes on as it began: with its own reading of a file, and unscaled targets."""
    folder = RunFolder(config.run_dir) if config.run_dir else None
    began = Description.read(folder.data_file) if folder and folder.has_results() else None
    if began and began.source == "tables" and not began.has_table_defaults:
        return loading.load(config, began, devices)
    examples = loading.load(config, began if config.data["_target_"] in REVISED_READERS else None, devices)
    if began and examples.description and not began.target_mean:
        examples.description.target_mean = examples.description.target_scale = None
    return examples


def _updates(config: Config, length: RunLength, per_epoch: int | None) -> int | None:
    """How many updates the run will make. An epoch's last update may have fewer batches than the others."""
    batches = config.train.accumulation_steps or config.optimizer.get("gradient_accumulation_steps") or 1
    steps = length.planned_steps(per_epoch)
    if not (steps and per_epoch):
        return steps and math.ceil(steps / batches)
    return steps // per_epoch * math.ceil(per_epoch / batches) + math.ceil(steps % per_epoch / batches)
