"""Scoring a trained model, on the engine that validates during training."""

from dataclasses import replace
from typing import Any

from trainer.data import loading
from trainer.data.batches import some_inputs
from trainer.engine.loop import Loop, Schedule
from trainer.errors import BadInput
from trainer.inference.trained import Trained
from trainer.job import Job, prepare, process_settings
from trainer.models import assembly
from trainer.models.compiling import compile_model
from trainer.tuning.candidates import Space


def evaluate(trained: Trained, other_data: bool) -> dict[str, Any]:
    """On the run's validation split. Other data is scored whole, unless it brings a test split of its own."""
    config, model = trained.config, trained.model
    if not config.data:
        raise BadInput("The run was made by trainer.fit, so it names no data. Add, say, data=npz data.path=FILE.")
    if other_data and "validation_fraction" in config.data:
        config.data["validation_fraction"] = 0
    examples = loading.load(config, trained.description, trained.devices)
    part = examples.train if examples.validation is None else examples.validation
    data = loading.batched(examples, part, config.train.batch_size or 64, False, trained.devices)
    description = trained.description or examples.description
    y_pred = assembly.check_fit(model, examples.description, some_inputs(data)) if examples.description else None
    if config.model:
        compile_model(model, replace(config, schedule={}), description, y_pred, None)
    with process_settings(config, trained.devices):
        ready = prepare(config, Job(model, data, None, Schedule(1)), trained.devices)
        # One pass is too short to tune for.
        plan = Space(config.compile, ready).first_round()[0]
        return Loop(ready.session, plan, ready.feed, None, ready.schedule).evaluate(ready.feed)
