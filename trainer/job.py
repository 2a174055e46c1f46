"""What to train, as the command line and `trainer.fit` both describe it, and making that ready to run."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import tensorflow as tf

from trainer import private
from trainer.config.schema import Config
from trainer.data.batches import Batches
from trainer.devices import Devices, cudnn
from trainer.engine import identity
from trainer.engine.loop import Schedule
from trainer.engine.session import Session
from trainer.engine.variables import optimizers_of
from trainer.errors import BadInput
from trainer.feeds import Feed, Position, feed_for
from trainer.models.hooks import has_own


@dataclass
class Job:
    model: keras.Model
    train: Batches
    validation: Batches | None
    schedule: Schedule
    callbacks: list[Any] = field(default_factory=list)
    initial_epoch: int = 0
    data_record: dict[str, Any] | None = None  # how raw files became inputs, to be saved with the model


@dataclass
class Prepared:
    session: Session
    feed: Feed
    validation: Feed | None
    schedule: Schedule
    seed: int
    planned_steps: int | None

    @property
    def later_compiles(self) -> float:
        """What a plan compiles besides its first step, in units of that. Evaluation has no backward pass."""
        shapes = [1 + one.has_short_batch if one else 0 for one in (self.feed, self.validation)]
        return shapes[0] - 1 + shapes[1] / 3


def prepare(config: Config, job: Job, devices: Devices, seed: int | None = None) -> Prepared:
    seed = seed if seed is not None else config.seed
    seed = devices.from_chief(_seed_from_keras(job.model) if seed is None else seed)
    feed = feed_for(job.train, devices, seed)
    feed.position = Position(passes=job.initial_epoch)
    if job.schedule.steps_per_epoch is None and feed.endless:
        if job.schedule.steps is None:
            raise BadInput("The data never ends, so an epoch has no length. Set steps_per_epoch or train.steps.")
        job.schedule = replace(job.schedule, steps_per_epoch=job.schedule.steps)
    validation = feed_for(job.validation, devices) if job.validation else None
    if validation and validation.endless and job.schedule.validation_steps is None:
        raise BadInput("The validation data never ends. Set validation_steps.")
    feeds = [one for one in (feed, validation) if one]
    for one in feeds if devices.workers > 1 else ():
        _check_workers_read_alike(one, devices)
    session = Session.of(job.model, devices, feed, _accumulation(config, job.model), bool(config.compile.run_eagerly))
    session.cudnn_refusal = _cudnn_refusal(job.model, feeds, devices)
    session.state.skipped_in_a_row.assign(0)
    session.replicas.push()
    planned = job.schedule.planned_steps(feed.steps, job.initial_epoch)
    return Prepared(session, feed, validation, job.schedule, seed, planned)


def _seed_from_keras(model: keras.Model) -> int:
    """Follows `keras.utils.set_random_seed`, without using up a number that a layer built later would have drawn.
    It changes as the model trains, so that a loop of one-epoch calls does not repeat one order."""
    twin = random.Random()
    twin.setstate(random.getstate())
    return twin.randrange(2**31) + sum(int(optimizer.iterations.numpy()) for optimizer in optimizers_of(model))


def _check_workers_read_alike(feed: Feed, devices: Devices) -> None:
    """Each takes its own rows of the same batches, unless the user's function has shared the data out."""
    # Counting a batch's rows may be a collective, and later only the chief might ask.
    rows = feed.batch_rows
    if feed.user_sharded:
        return
    if not devices.agree([rows, identity.of_data(feed), feed.sharded or identity.of_tensors(feed.sample)]):
        raise BadInput(
            "The workers read different batches. Give each the whole data set and shuffle it with a seed, "
            "or let the data function name worker and workers, and shard for itself."
        )


def _cudnn_refusal(model: keras.Model, feeds: list[Feed], devices: Devices) -> str | None:
    if devices.kind != "GPU" or not cudnn.layers_of(model):
        return None

    def inputs_of(batch: Any) -> Any:
        return keras.utils.unpack_x_y_sample_weight(batch)[0]

    faults = (cudnn.unfit_mask(model, inputs_of(feed.spec), map(inputs_of, feed.preview())) for feed in feeds)
    return next(filter(None, devices.all_gather(next(filter(None, faults), None))), None)


def _accumulation(config: Config, model: keras.Model) -> int:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    # In a model's own train step, its optimizer accumulates in Keras's way.
    its_own = None if has_own(model, "train_step") else getattr(optimizer, "gradient_accumulation_steps", None)
    return config.train.accumulation_steps or its_own or 1


@contextmanager
def process_settings(config: Config, devices: Devices) -> Iterator[None]:
    """TensorFlow's global switches and its default device, put back afterwards."""
    with ExitStack() as stack:
        if config.deterministic and not private.determinism_enabled():
            tf.config.experimental.enable_op_determinism()
            stack.callback(private.disable_determinism)
        if config.compile.tf32 is not None:
            switch = tf.config.experimental.enable_tensor_float_32_execution
            stack.callback(switch, tf.config.experimental.tensor_float_32_execution_enabled())
            switch(config.compile.tf32)
        stack.enter_context(private.outside_strategy_scope())
        stack.enter_context(devices.on_first())
        yield
