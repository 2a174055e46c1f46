"""Keras callbacks, as an observer of the loop."""

import math
from collections.abc import Callable

import keras

from trainer.engine.loop import Loop
from trainer.engine.observers import Observer
from trainer.engine.program import Block
from trainer.engine.progress import Logs
from trainer.internals import keras_private

BATCH_HOOKS = {
    True: ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"),
    False: ("on_test_batch_begin", "on_test_batch_end"),
}
# The step stops at the first loss that is not finite, so TerminateOnNaN sees it at the end of a block.
CONTENT_WITH_BLOCKS = (keras.callbacks.ProgbarLogger, keras.callbacks.TerminateOnNaN)


def needs_batches(callback: keras.callbacks.Callback, training: bool) -> bool:
    """Some of Keras's own callbacks define batch hooks that do nothing at epoch frequency."""
    if isinstance(callback, keras.callbacks.CallbackList):
        return True  # a subclass, which may do anything in its hooks
    for hook in BATCH_HOOKS[training]:
        function = getattr(getattr(callback, hook), "__func__", None)
        if function is getattr(keras.callbacks.Callback, hook):
            continue
        if not getattr(function, "__module__", "").startswith("keras.") or not _rests_between_epochs(callback):
            return True
    return False


def _rests_between_epochs(callback: keras.callbacks.Callback) -> bool:
    if isinstance(callback, keras.callbacks.TensorBoard):
        return callback.update_freq == "epoch" and not keras_private.profiles_batches(callback)
    return isinstance(callback, CONTENT_WITH_BLOCKS) or getattr(callback, "save_freq", None) == "epoch"


class Callbacks(Observer):
    """Calls Keras's hooks at the loop's events, and keeps the user's model up to date for those that look at it."""

    def __init__(self, callbacks: list[keras.callbacks.Callback], loop: Loop, verbose: int) -> None:
        self._loop, model = loop, loop.model
        params = {
            "verbose": verbose,
            "epochs": loop.length.epochs,
            "steps": loop.length.steps_per_epoch or loop.feed.steps,
        }
        self.list = keras.callbacks.CallbackList(list(callbacks), add_history=True, model=model, **params)
        self.history = model.history
        everyone = self.list.callbacks
        self.per_batch = {phase: [one for one in everyone if needs_batches(one, phase)] for phase in BATCH_HOOKS}
        self._hears_blocks = bool(self.per_batch[True]) or any(isinstance(one, CONTENT_WITH_BLOCKS) for one in everyone)
        self.not_begun: list[keras.callbacks.Callback] = []  # in an epoch that is resumed

    @property
    def with_batch_hooks(self) -> list[str]:
        return [type(callback).__name__ for callback in self.per_batch[True]]

    def max_block_steps(self, training: bool) -> float:
        return 1 if self.per_batch[training] else math.inf

    def on_begin(self) -> None:
        self.list.on_train_begin()
        progress = self._loop.progress
        progress.epoch = keras_private.restored_epoch(self._loop.model) or progress.epoch

    def on_epoch_begin(self) -> None:
        progress = self._loop.progress
        if not progress.epoch_has_steps:
            self.list.on_epoch_begin(progress.epoch)
        for callback in self.not_begun if progress.epoch_has_steps else ():
            callback.on_epoch_begin(progress.epoch, {})

    def before_block(self) -> None:
        if self._hears_blocks:
            self.list.on_train_batch_begin(self._loop.progress.step_in_epoch)
        if self.per_batch[True]:
            self._loop.push(settle=False)

    def after_block(self, block: Block) -> None:
        if self.per_batch[True]:
            self._loop.pull()
        if self._hears_blocks:
            self.list.on_train_batch_end(self._loop.progress.step_in_epoch - 1, self._loop.batch_logs())
        if self.per_batch[True]:
            self._loop.push(settle=False)

    def on_validation_begin(self) -> None:
        self.list.on_test_begin()

    def before_validation_block(self, step: int) -> None:
        if self.per_batch[False]:
            self.list.on_test_batch_begin(step)

    def after_validation_block(self, step: int, logs: Callable[[], Logs]) -> None:
        if self.per_batch[False]:
            self.list.on_test_batch_end(step - 1, logs())

    def on_validation_end(self, logs: Logs) -> None:
        self.list.on_test_end(logs)

    def on_epoch_end(self, logs: Logs) -> None:
        self.list.on_epoch_end(self._loop.progress.epoch, logs)

    def on_end(self) -> None:
        self.list.on_train_end(self._loop.progress.logs or None)

    @property
    def restored_epoch(self) -> int | None:
        """The one whose weights `EarlyStopping` gives the model at the end."""
        stopping = (one for one in self.list.callbacks if isinstance(one, keras.callbacks.EarlyStopping))
        return next((one.best_epoch for one in stopping if one.best_weights is not None), None)

    def logs_of_restored_epoch(self) -> Logs | None:
        if self.restored_epoch is None:
            return None
        epochs, history = self.history.epoch, self.history.history
        best = epochs.index(self.restored_epoch)
        return {name: values[best] for name, values in history.items() if len(values) == len(epochs)}
