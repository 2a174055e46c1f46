"""Scoring a model on a feed, in blocks like training's."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from trainer.data.batches import Batches
from trainer.engine.blocks import Agreement, BlockRunner, Planner
from trainer.engine.observers import Observers
from trainer.engine.progress import Logs
from trainer.feeds import Feed

Score = Callable[[Feed, int | None], Logs]  # of a feed, or at most so many batches of it


@dataclass
class Validation:
    """The data to validate on. As in Keras, it is opened at the first validation."""

    batches: Callable[[], Batches]
    feed_for: Callable[[Batches], Feed]
    max_steps: int | None = None
    early: Batches | None = None  # the same data, where looking at it before then does no harm
    around: Callable[[Validation, Score], Logs] | None = None  # the model's own `evaluate`

    @functools.cached_property
    def feed(self) -> Feed:
        return self.feed_for(self.batches())

    @property
    def early_feed(self) -> Feed | None:
        return self.feed_for(self.early) if self.early else None

    def run(self, score: Score) -> Logs:
        return self.around(self, score) if self.around else score(self.feed, self.max_steps)


class Evaluation:
    """Passes over data without updates. `planner` is asked once the callbacks have had their say."""

    def __init__(self, planner: Callable[[], Planner]) -> None:
        self._planner = planner
        self._blocks: BlockRunner | None = None

    def run(self, observers: Observers, feed: Feed, max_steps: int | None = None) -> Logs:
        model = self._planner().session.model
        feed.reset()
        model.make_test_function()
        model.stop_evaluating = False
        observers.tell("on_validation_begin")
        model.reset_metrics()
        self._planner().session.replicas.push()
        feed.begin_epoch()
        done, over, stopped, limit = 0, False, False, max_steps or math.inf
        while not (over or stopped) and done < limit:
            observers.tell("before_validation_block", done)
            blocks = self._runner(feed)
            steps = 1 if Agreement(model, feed.devices).stop_evaluating() else observers.max_block_steps(False)
            block, over = blocks.run(min(limit - done, steps), done)
            done += block.steps
            if block.steps:
                observers.tell("after_validation_block", done, functools.partial(blocks.program.logs, True))
            stopped = Agreement(model, feed.devices).stop_evaluating()
        if over or feed.restarts:
            feed.next_pass()
        feed.end_epoch(complete=not stopped)
        if not done:
            warnings.warn("The validation data ran out, so this epoch has no validation metrics.", stacklevel=1)
        logs = blocks.program.logs() if done else {}
        observers.tell("on_validation_end", logs)
        return logs

    def _runner(self, feed: Feed) -> BlockRunner:
        planner = self._planner()
        if not (self._blocks and self._blocks.planner is planner and self._blocks.feed is feed):
            self._blocks = BlockRunner(planner, feed, training=False)
        return self._blocks
