"""Making a run's last metrics those of the model that it ends with."""

from trainer.engine import identity
from trainer.engine.callbacks import Callbacks
from trainer.engine.loop import Loop
from trainer.engine.observers import Observer, Observers
from trainer.models.hooks import runs_users_code


class FinalMetrics(Observer):
    """After the last validation, EMA or a callback may still give the model other weights."""

    def __init__(self, loop: Loop, callbacks: Callbacks) -> None:
        self._loop, self._callbacks = loop, callbacks
        self._validated: str | None = None

    def on_trained(self) -> None:
        loop, callbacks = self._loop, self._callbacks.list.callbacks
        has_ema = any(getattr(optimizer, "use_ema", False) for optimizer in loop.session.state.optimizers)
        may_change = has_ema or any(map(runs_users_code, callbacks))
        if may_change and any(name.startswith("val_") for name in loop.progress.logs):
            self._validated = identity.of_weights(loop.model)

    def on_end(self) -> None:
        loop, progress = self._loop, self._loop.progress
        if restored := self._callbacks.logs_of_restored_epoch():
            progress.logs = restored
        elif self._validated and loop.feed.devices.all_reduce_max(identity.of_weights(loop.model) != self._validated):
            progress.logs = {name: value for name, value in progress.logs.items() if not name.startswith("val_")}
            # A generator's batches are gone, so it is better to report nothing.
            if loop.ready.validation and (loop.ready.validation.around or loop.ready.validation.feed.restarts):
                progress.logs |= loop.validate(Observers())
