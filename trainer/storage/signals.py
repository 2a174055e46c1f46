"""Turning SIGTERM and Ctrl-C into a checkpoint."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trainer.engine.loop import Observer
from trainer.errors import Interrupted

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Signals(Observer):
    def __init__(self) -> None:
        self.received = 0
        self.save: Callable[[], None] = lambda: None
        self.second_interrupt: Any = signal.default_int_handler
        self._before: dict[int, Any] = {}

    @contextmanager
    def handled(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in SIGNALS}
        try:
            yield
        finally:
            for number, handler in self._before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _frame: Any) -> None:
        self.received = number
        if number == signal.SIGINT:
            # A second Ctrl-C does not wait. Schedulers repeat SIGTERM, so that stays ours.
            signal.signal(number, self.second_interrupt)

    def at_rest(self, last: bool) -> None:
        number = int(self.loop.session.devices.most(self.received))
        if number and not last:
            self.save()
            raise Interrupted(f"Stopped by {signal.Signals(number).name} at step {self.loop.progress.step}.", number)

    def after_validation_block(self, step: int, logs: Any) -> None:
        # Callbacks may have swapped the weights for validation, so it is ended first, and done again on resuming.
        if self.received and self.loop.progress.awaiting_validation is not None:
            self.loop.model.stop_evaluating = True

    def on_validation_end(self, logs: dict[str, Any]) -> None:
        self.at_rest(last=self.loop.progress.awaiting_validation is None)
