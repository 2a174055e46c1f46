"""Scoring a model on a feed, in blocks like training's."""

import math
import warnings

from trainer.compilation.plan import Plan
from trainer.engine.blocks import Agreement, BlockRunner
from trainer.engine.observers import Observers
from trainer.engine.progress import Logs
from trainer.engine.session import Session
from trainer.feeds import Feed


class Evaluation:
    """A pass over validation data, or at most `max_steps` of it, that can be run again after each epoch."""

    def __init__(self, session: Session, plan: Plan, feed: Feed, max_steps: int | None = None) -> None:
        self._session, self._max_steps = session, max_steps or math.inf
        self._agreement = Agreement(session.model, session.devices)
        program = session.program(plan, feed, training=False)
        self._blocks = BlockRunner(program, feed, plan.steps_per_execution, self._agreement)

    def run(self, observers: Observers) -> Logs:
        model, feed, program = self._session.model, self._blocks.feed, self._blocks.program
        model.stop_evaluating = False
        observers.tell("on_validation_begin")
        model.reset_metrics()
        self._session.replicas.push()
        feed.begin_epoch()
        done, over = 0, False
        while not over and done < self._max_steps and not self._agreement.stop_evaluating():
            observers.tell("before_validation_block", done)
            block, over = self._blocks.run(min(self._max_steps - done, observers.max_block_steps(False)), done)
            done += block.steps
            if block.steps:
                observers.tell("after_validation_block", done, program.logs)
        if over or feed.restarts:
            feed.next_pass()
        feed.end_epoch()
        if not done:
            warnings.warn("The validation data ran out, so this epoch has no validation metrics.", stacklevel=1)
        logs = program.logs() if done else {}
        observers.tell("on_validation_end", logs)
        return logs
