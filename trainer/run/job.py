"""What to train, as the command line and `trainer.fit` both describe it, and making that ready to run."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import keras

from trainer.config.schema import Config
from trainer.data.batches import Batches, Stream
from trainer.data.examples import Description
from trainer.devices import Devices
from trainer.engine import identity
from trainer.engine.evaluation import Score, Validation
from trainer.engine.prepared import Prepared
from trainer.engine.progress import Logs, RunLength
from trainer.engine.variables import optimizers_of
from trainer.errors import BadInput
from trainer.feeds import Feed, Position, feed_for
from trainer.run import lengths


@dataclass
class Job:
    """A compiled model, its data, and how long to train it."""

    model: keras.Model
    train: Batches
    validation: Batches | None  # None also if it cannot be looked at without reading from it
    length: RunLength
    callbacks: list[keras.callbacks.Callback] = field(default_factory=list)
    initial_epoch: int = 0
    description: Description | None = None  # how raw files became inputs, to be saved with the model
    reread_validation: Callable[[], Batches] | None = None  # where hooks may change it before it is first used
    evaluate: Callable[[Validation, Score], Logs] | None = None  # validates through the model's own `evaluate`
    data_lines: dict[str, str] = field(default_factory=dict)  # for the header, by their labels


def prepare(config: Config, job: Job, devices: Devices, seed: int | None = None) -> Prepared:
    seed = seed if seed is not None else config.seed
    seed = devices.from_chief(_seed_from_keras(job.model) if seed is None else seed)
    feed = feed_for(job.train, devices, seed)
    feed.position = Position(passes=job.initial_epoch)
    length = lengths.fitted(job.length, feed.endless)

    def validation_feed(batches: Batches) -> Feed:
        found = feed_for(batches, devices)
        lengths.check_validation_ends(length, found.endless)
        if devices.workers > 1:
            check_workers_read_alike(found)
        return found

    validation, early = None, job.validation
    if batches := job.reread_validation or ((lambda: early) if early else None):
        lengths.check_validation_ends(length, isinstance(early, Stream) and early.endless)
        validation = Validation(batches, validation_feed, length.validation_steps, early, job.evaluate)
    return Prepared(config, job.model, feed, validation, length, seed, job.initial_epoch)


def _seed_from_keras(model: keras.Model) -> int:
    """Follows `keras.utils.set_random_seed`, without using up a number that a layer built later would have drawn.
    It changes as the model trains, so that a loop of one-epoch calls does not repeat one order."""
    twin = random.Random()
    twin.setstate(random.getstate())
    return twin.randrange(2**31) + sum(int(optimizer.iterations.numpy()) for optimizer in optimizers_of(model))


def check_workers_read_alike(feed: Feed) -> None:
    """Each takes its own rows of the same batches, unless the user's function has shared the data out."""
    # Counting a batch's rows may be a collective, and later only the chief might ask.
    devices, rows = feed.devices, feed.batch_rows
    if devices.workers == 1 or feed.user_sharded:
        return
    if not devices.agree([rows, identity.of_data(feed), feed.sharded or identity.of_tensors(feed.sample)]):
        raise BadInput(
            "The workers read different batches. Give each the whole data set and shuffle it with a seed, "
            "or let the data function name worker and workers, and shard for itself."
        )
