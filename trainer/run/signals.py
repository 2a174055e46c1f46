"""Turning SIGTERM and Ctrl-C into a checkpoint."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from trainer.engine.loop import Loop
from trainer.engine.observers import Observer
from trainer.engine.progress import Logs
from trainer.errors import Interrupted

SIGNALS = (signal.SIGINT, signal.SIGTERM)
Handler = Callable[[int, FrameType | None], object] | int | None


class Signals:
    """Notes a signal, for the loop to act on between blocks."""

    def __init__(self, second_interrupt: Handler) -> None:
        self.received = 0
        self._second_interrupt = second_interrupt
        self._before: dict[int, Handler] = {}

    @contextmanager
    def handled(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in SIGNALS}
        try:
            yield
        finally:
            for number, handler in self._before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        self.received = number
        if number == signal.SIGINT:
            # A second Ctrl-C does not wait. Schedulers repeat SIGTERM, so that stays ours.
            signal.signal(number, self._second_interrupt)


class Interruption(Observer):
    """Once any worker has had a signal, saves at the next place that a run can resume from, and raises."""

    def __init__(self, signals: Signals, loop: Loop, save: Callable[[], None] | None) -> None:
        self._signals, self._loop, self._save = signals, loop, save

    def at_rest(self, last: bool) -> None:
        number = int(self._loop.session.devices.all_reduce_max(self._signals.received))
        if number and not last:
            if self._save:
                self._save()
            raise Interrupted(f"Stopped by {signal.Signals(number).name} at step {self._loop.progress.step}.", number)

    def after_validation_block(self, step: int, logs: Callable[[], Logs]) -> None:
        # Callbacks may have swapped the weights for validation, so it is ended first, and done again on resuming.
        if self._signals.received and self._loop.progress.epoch_is_trained:
            self._loop.model.stop_evaluating = True

    def on_validation_end(self, logs: Logs) -> None:
        self.at_rest(last=not self._loop.progress.epoch_is_trained)
