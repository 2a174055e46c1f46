"""The outer loop: epochs of blocks, with observers told in between."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from trainer.compilation.plan import Plan
from trainer.engine.blocks import Agreement, BlockRunner
from trainer.engine.evaluation import Evaluation
from trainer.engine.observers import Gauges, Observer, Observers, Snapshot
from trainer.engine.prepared import Prepared
from trainer.engine.program import Block
from trainer.engine.progress import Logs, Progress
from trainer.engine.timing import Timing


class Loop:
    """Trains a prepared model under one plan, until its length is reached, it is stopped, or it diverges."""

    def __init__(self, ready: Prepared, plan: Plan) -> None:
        session = ready.session
        self.session, self.plan, self.feed, self.length = session, plan, ready.feed, ready.length
        self.model, self.replicas = session.model, session.replicas
        self.progress = Progress(epoch=ready.first_epoch)
        self.timing = Timing()
        self.diverged = False
        self._program = session.program(plan, self.feed)
        self._accumulation = self._program.step.accumulation
        self._agreement = Agreement(self.model, session.devices)
        self._blocks = BlockRunner(self._program, self.feed, plan.steps_per_execution, self._agreement)
        self._validation = ready.validation and Evaluation(
            session, plan, ready.validation, self.length.validation_steps
        )
        self._observers = Observers()
        self._logs: Logs | None = None

    def run(self, observers: Sequence[Observer]) -> None:
        self._observers = Observers(observers)
        self.model.stop_training = False
        try:
            self._observers.tell("on_begin")
            for _ in self.progress.epochs(self._is_over):
                self._epoch()
            if self.progress.step and self.model.optimizer is not None and not self.diverged:
                self.model.optimizer.finalize_variable_values(self.model.trainable_weights)
            self._observers.tell("on_end")
        finally:
            self.feed.end_epoch()
            self._observers.tell("close")

    def _is_over(self) -> bool:
        return self.length.is_reached(self.progress) or self.progress.stopped_early or self.diverged

    def _epoch(self) -> None:
        self._begin_epoch()
        complete = self.progress.epoch_is_trained or self._train_and_pull()
        if not self.progress.epoch_has_steps:
            warnings.warn(f"The data ran out in epoch {self.progress.epoch + 1}, so training stops.", stacklevel=1)
            self.progress.stopped_early = True
        elif not self.diverged or self.model.stop_training:
            self._end_epoch(complete)

    def _begin_epoch(self) -> None:
        if not self.progress.epoch_has_steps:
            self.model.reset_metrics()
        self.feed.begin_epoch()
        self._observers.tell("on_epoch_begin")
        self.session.state.settle()
        self.replicas.push()

    def _end_epoch(self, complete: bool) -> None:
        progress = self.progress
        logs = progress.end_training(self.logs, complete)
        if not complete:
            self._rest(last=True)
        self.feed.end_epoch()
        if self._validation and (self.length.validates_after(progress.epoch) or not self.length.steps_left(progress)):
            logs |= {f"val_{name}": value for name, value in self._validation.run(self._observers).items()}
        self._observers.tell("on_epoch_end", logs)
        progress.stopped_early |= self._agreement.stop_training()
        progress.end_epoch(logs, complete)
        if complete:
            self._rest(last=self._is_over())

    def _train_and_pull(self) -> bool:
        """The user's model gets what the replicas learnt, also when training is cut short."""
        try:
            complete = not self._is_over() and self._train()
        except BaseException:
            # Pulling is a collective, in which other workers would not join.
            if self._agreement.alone:
                self.replicas.pull()
            raise
        self.replicas.pull()
        return complete

    def _train(self) -> bool:
        """Returns whether the epoch ran to its end."""
        self._accumulation.start_at(self.progress.step_in_epoch)
        while not (complete := self._train_block()) and not self._is_over():
            if self._agreement.stop_training():
                self._update_with_what_is_left()
                self.progress.stopped_early = True
            elif not self._accumulation.is_between_updates(self.progress.step_in_epoch):
                self._rest(last=False)
            if self._is_over():
                break
        return complete

    def _train_block(self) -> bool:
        """Returns whether it ended the epoch."""
        progress, length = self.progress, self.length
        self._observers.tell("before_block")
        limits = (
            length.steps_left(progress),
            length.steps_left_in_epoch(progress),
            self._observers.max_block_steps(True),
        )
        mid_pass = self.feed.position.batches > 0
        block, pass_over = self._blocks.run(min(limits), progress.step_in_epoch)
        progress.add_steps(block.steps)
        if pass_over:
            self.feed.next_pass()
        complete = pass_over or not length.steps_left_in_epoch(progress)
        if block.healthy and (complete or not length.steps_left(progress)):
            block.healthy = self._update_with_what_is_left()
        self._after(block)
        if mid_pass and not progress.epoch_has_steps:
            # The last epoch ended exactly with the data, which only reading on could show.
            return self._train_block()
        return complete

    def _update_with_what_is_left(self) -> bool:
        """Returns whether training can go on."""
        return not self._accumulation.is_between_updates(self.progress.step_in_epoch) or bool(self._program.flush())

    def _after(self, block: Block) -> None:
        self.diverged, self._logs = not block.healthy, None
        if not self._agreement.alone:
            # Reading metrics is a collective, so it cannot be left to an observer that only the chief has.
            self.logs()
        if block.steps:
            self._observers.tell("after_block", block)
            self.timing.add(block)

    def _rest(self, last: bool) -> None:
        if not self.diverged:
            self._observers.tell("at_rest", last)

    def logs(self) -> Logs:
        """The epoch's metrics so far."""
        if self._logs is None:
            self._logs = self._program.logs()
        return self._logs

    def _gauges(self) -> Gauges:
        state = self.session.state
        return Gauges(
            *(self.replicas.read(one).numpy().item() for one in (state.learning_rate, state.loss_scale, state.skipped))
        )

    def snapshot(self) -> Snapshot:
        session, feed, program = self.session, self.feed, self._program
        return Snapshot(
            model=self.model,
            optimizer=session.state.optimizer,
            plan=self.plan,
            devices=session.devices,
            length=self.length,
            steps_per_pass=feed.steps,
            batch_size=feed.batch_rows,
            has_short_batch=feed.has_short_batch,
            accumulation=session.accumulation,
            scales_loss=program.step.update.scaled,
            uses_cudnn=program.compiler.uses_cudnn,
            flops_per_example=session.state.built.flops_per_example,
            progress=replace(self.progress),
            timing=self.timing,
            next_batch_is_short=feed.has_short_batch and feed.position.batches + 1 == feed.steps,
            rehearsal_seconds=program.compile_seconds,
            traces=program.traces,
            rewrites=program.rewrites_that_ran,
            graph=program.step.graph,
            logs=self.logs,
            gauges=self._gauges,
            weights_are_finite=session.state.is_finite,
        )
