"""The outer loop: epochs of blocks, with observers told in between."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import keras

from trainer.aliases import Batch
from trainer.compilation import legality
from trainer.devices import freed_memory
from trainer.engine.blocks import Agreement, BlockRunner, Planner
from trainer.engine.evaluation import Evaluation
from trainer.engine.observers import Gauges, Observer, Observers, Snapshot
from trainer.engine.prepared import Prepared
from trainer.engine.program import Block
from trainer.engine.progress import Logs, Progress
from trainer.engine.session import Session
from trainer.engine.timing import Timing
from trainer.internals import keras_private


class Loop:
    """Trains a prepared model until its length is reached, it is stopped, or it diverges.

    As in Keras, the model is built and traced only once the first batch's hooks have run, and again after a hook has
    compiled it. Each time, `make_planner` is asked how to run it.
    """

    def __init__(self, ready: Prepared, make_planner: Callable[[], Planner]) -> None:
        self.ready, self.model, self.feed, self.length = ready, ready.model, ready.feed, ready.length
        self.progress = Progress(epoch=ready.first_epoch)
        self.timing = Timing()
        self.diverged = False
        self.diverged_on: Batch | None = None
        self._make_planner = make_planner
        self._runner: BlockRunner | None = None
        self._agreement = Agreement(self.model, self.feed.devices)
        self._evaluation = Evaluation(self.planner)
        self._observers = Observers()
        self._latecomers: Callable[[], Sequence[Observer]] = list
        self._logs: Logs | None = None

    def run(
        self, callbacks: Observer, latecomers: Callable[[], Sequence[Observer]], restore: Callable[[], None]
    ) -> None:
        """`latecomers` are the observers that need a built model. `restore` comes after `on_train_begin`."""
        self._observers, self._latecomers = Observers([callbacks]), latecomers
        self.feed.reset()
        self.model.stop_training = False
        self.model.make_train_function()
        try:
            self._observers.tell("on_begin")
            restore()
            for _ in self.progress.epochs(self._is_over):
                self._epoch()
            self.planner()
            if self.progress.step and self.model.optimizer is not None and not self.diverged:
                self._observers.tell("on_trained")
                self._finalise_weights()
            self._observers.tell("on_end")
        finally:
            freed_memory.set_scarce(False)
            self.feed.end_epoch(complete=False)
            if self._runner:
                self._runner.planner.close(self.progress.stopped_early or not self._is_over())
            self._observers.tell("close")

    def _finalise_weights(self) -> None:
        """Keras pairs averages with weights by place, which goes wrong if a layer was frozen in between."""
        optimizer, weights = self.model.optimizer, self.model.trainable_weights
        if getattr(optimizer, "use_ema", False) and optimizer.built:
            trains = set(map(id, weights))
            own = keras_private.optimised_weights(optimizer)
            if not trains.isdisjoint(map(id, own)):
                weights = [one if id(one) in trains else keras.Variable(one.value) for one in own]
        optimizer.finalize_variable_values(weights)

    def planner(self, missed: Sequence[str] = ()) -> Planner:
        """For the model as it is compiled now. Latecomers are told of the events that they have `missed`."""
        before = self._runner
        if before and before.planner.session.is_current:
            return before.planner
        if before:
            before.planner.close(stopped_early=True)
            self.ready.forget_session()
        planner = self._make_planner()
        self._runner = BlockRunner(planner, self.feed, training=True)
        if before:
            planner.session.state.take_over(before.planner.session.state)
        self.push()
        if not before:
            self._observers.join(self._latecomers(), ["on_begin", *missed])
        return planner

    def resume(self) -> None:
        """The step is traced at once, as it was before the hooks that are still to come."""
        self.planner()
        if not self._is_over():
            self._blocks.program.trace(self.feed.rehearsal(1)[0])

    @property
    def _blocks(self) -> BlockRunner:
        assert self._runner
        return self._runner

    @property
    def session(self) -> Session:
        return self._blocks.planner.session

    def push(self, settle: bool = True) -> None:
        """Hooks may have changed the user's model."""
        if self._runner:
            if settle:
                self.session.state.settle()
            self.session.replicas.push()

    def pull(self) -> None:
        if self._runner:
            self.session.replicas.pull()

    def validate(self, observers: Observers) -> Logs:
        assert self.ready.validation
        logs = self.ready.validation.run(functools.partial(self._evaluation.run, observers))
        return {f"val_{name}": value for name, value in logs.items()}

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
        self._observers.tell("on_epoch_begin")
        if not self.progress.epoch_is_trained:
            self.feed.begin_epoch()
        self.push()

    def _end_epoch(self, complete: bool) -> None:
        progress = self.progress
        logs = progress.end_training(self.logs, complete)
        if not complete:
            self._rest(last=True)
        self.feed.end_epoch(complete=not self.model.stop_training)
        is_due = self.length.validates_after(progress.epoch) or not self.length.steps_left(progress)
        if self.ready.validation and is_due:
            logs |= self.validate(self._observers)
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
                self.pull()
            raise
        self.pull()
        return complete

    def _train(self) -> bool:
        """Returns whether the epoch ran to its end."""
        while not (complete := self._train_block()) and not self._is_over():
            if self._agreement.stop_training():
                self._update_with_what_is_left()
                self.progress.stopped_early = True
            elif not self._is_between_updates():
                self._rest(last=False)
            if self._is_over():
                break
        return complete

    def _train_block(self) -> bool:
        """Returns whether it ended the epoch."""
        progress, length = self.progress, self.length
        self._observers.tell("before_block")
        if self._runner and not self.session.is_current:
            self._update_with_what_is_left()
            self.pull()
        self.planner(missed=["on_epoch_begin", "before_block"])
        limits = (
            length.steps_left(progress),
            length.steps_left_in_epoch(progress),
            # Keras looks at `stop_training` after a batch, so one that a hook has set already still gets that.
            1 if self._agreement.stop_training() else self._observers.max_block_steps(True),
        )
        mid_pass = self.feed.position.batches > 0
        block, pass_over = self._blocks.run(min(limits), progress.step_in_epoch)
        progress.add_steps(block.steps)
        if not block.healthy:
            self.diverged_on = self.feed.last_read() or block.last_batch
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

    def _is_between_updates(self) -> bool:
        return self._blocks.program.step.accumulation.is_between_updates(self.progress.step_in_epoch)

    def _update_with_what_is_left(self) -> bool:
        """Returns whether training can go on."""
        return not self._is_between_updates() or bool(self._blocks.program.flush())

    def _after(self, block: Block) -> None:
        self.diverged, self._logs = not block.healthy, None
        if not self._agreement.alone:
            # Reading metrics is a collective, so it cannot be left to an observer that only the chief has.
            self.logs()
        if block.steps:
            self._observers.tell("after_block", block)
            self.timing.add(block)

    def _rest(self, last: bool) -> None:
        # Between a hook's compile and the next step, the model is not the one that the session describes.
        if not self.diverged and (last or self.session.is_current):
            self._observers.tell("at_rest", last)

    def logs(self) -> Logs:
        """The epoch's metrics so far."""
        if self._logs is None:
            self._logs = self._blocks.program.logs()
        return self._logs

    def batch_logs(self) -> Logs:
        """What Keras would hand to a hook after the last batch."""
        return (
            self._blocks.program.logs(of_last_batch=True) if self._blocks.program.step.returned.names else self.logs()
        )

    def _gauges(self) -> Gauges:
        state, read = self.session.state, self.session.replicas.read
        return Gauges(*(read(one).numpy().item() for one in (state.learning_rate, state.loss_scale, state.skipped)))

    def snapshot(self) -> Snapshot:
        session, feed, plan = self.session, self.feed, self._blocks.planner.plan
        program = session.program(plan, feed)
        return Snapshot(
            model=self.model,
            optimizer=session.state.optimizer,
            plan=plan,
            devices=session.devices,
            length=self.length,
            steps_per_pass=feed.steps,
            batch_size=feed.batch_rows,
            has_short_batch=feed.has_short_batch,
            accumulation=session.accumulation,
            scales_loss=program.step.update.scaled,
            uses_cudnn=program.compiler.uses_cudnn,
            flops_per_example=self.ready.flops_per_example,
            progress=replace(self.progress),
            timing=self.timing,
            next_batch_is_short=feed.next_is_short,
            rehearsal_seconds=self._blocks.planner.rehearsal_seconds,
            traces=program.traces,
            rewrites=program.rewrites_that_ran,
            kernels=tuple(sorted(program.compiler.kernels)),
            savings=program.savings_that_ran,
            dropped=legality.dropped(plan, self.ready.situation),
            graph=program.step.graph,
            logs=self.logs,
            gauges=self._gauges,
            weights_are_finite=session.state.is_finite,
        )
