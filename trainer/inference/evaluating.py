"""Scoring a trained model, on the engine that validates during training."""

from dataclasses import replace

from trainer.data import loading
from trainer.data.batches import some_inputs
from trainer.engine.blocks import Planner
from trainer.engine.evaluation import Evaluation
from trainer.engine.observers import Observers
from trainer.engine.prepared import Prepared
from trainer.engine.progress import Logs, RunLength
from trainer.errors import BadInput
from trainer.feeds import feed_for
from trainer.inference.assessing import assess
from trainer.inference.kernel_plan import kernel_plan
from trainer.inference.trained import Trained
from trainer.models import assembly, outputs
from trainer.models.optimizer_and_loss import compile_model
from trainer.reports.scores import Grid


def evaluate(trained: Trained, other_data: bool, by_class: bool = False) -> tuple[Logs, dict[str, Grid]]:
    """On the run's validation split. Other data is scored whole, unless it brings a test split of its own."""
    config = trained.config
    model = outputs.suited(trained.model, config, trained.description)
    if not config.data:
        raise BadInput("The run was made by trainer.fit, so it names no data. Add, say, data=npz data.path=FILE.")
    if other_data and "validation_fraction" in config.data:
        config.data["validation_fraction"] = 0
    examples = loading.for_model(loading.load(config, trained.description, trained.devices), model)
    part = examples.train if examples.validation is None else examples.validation
    data = loading.batched(examples, part, config.train.batch_size or 64, False, trained.devices)
    description = trained.description or examples.description
    y_pred = assembly.check_fit(model, examples.description, some_inputs(data)) if examples.description else None
    if config.model:
        compile_model(model, replace(config, optimizer={}, schedule={}), description, y_pred, None)
    feed = feed_for(data, trained.devices)
    if feed.endless:
        raise BadInput("The data never ends, so it cannot be scored whole. Have the data function return one pass.")
    scores = assess(model, data, description, trained.devices) if by_class and description else None
    if by_class and not (scores and scores.classes):
        raise BadInput("--per-class is for a model that gives one class per example. Leave it out.")
    ready = Prepared(config, model, feed, None, RunLength(1))
    # One pass is too short to tune for.
    guess = ready.plans(config.compile).guess()
    planner = Planner(ready.session, guess if guess.kernels else kernel_plan(trained) or guess)
    return Evaluation(lambda: planner).run(Observers(), feed), scores.by_class() if scores else {}
