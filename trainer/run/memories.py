"""What a checkpoint holds of Python objects: callbacks, the data source, and what hooks have set on the model."""

import os
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from trainer.aliases import Record
from trainer.engine import identity
from trainer.engine.variables import all_optimizers
from trainer.internals import keras_private
from trainer.internals.patching import patched
from trainer.models.hooks import is_users
from trainer.run import attributes, description
from trainer.run.attributes import Watch
from trainer.run.job import Job

# The first release stored Keras's callbacks by position, without their class. Each has an attribute that shows it.
TELLTALES = {
    "history": keras.callbacks.History,
    "cooldown_counter": keras.callbacks.ReduceLROnPlateau,
    "stopped_epoch": keras.callbacks.EarlyStopping,
    "best": keras.callbacks.ModelCheckpoint,
}


class CallbackMemory:
    """Finds each callback's state again by its class and settings, wherever it stands in the list."""

    def __init__(self, callbacks: list[keras.callbacks.Callback]) -> None:
        self._callbacks = callbacks
        self._names = [
            [type(one).__qualname__, getattr(one, "monitor", None), attributes.digest(_settings(one))]
            for one in callbacks
        ]
        self._watches: list[Watch] = []

    def watch(self) -> None:
        """After `on_train_begin`: what that sets, such as the time, belongs to this process."""
        self._watches = list(map(Watch, self._callbacks))

    def memory(self) -> list[Record]:
        return [
            {"name": attributes.stored(name), **watch.memory(), "file_size": _logged_bytes(callback)}
            for callback, name, watch in zip(self._callbacks, self._names, self._watches, strict=True)
        ]

    def recall(self, memories: list[Record], cut_logs: bool) -> list[keras.callbacks.Callback]:
        """Returns those that lack what their `on_epoch_begin` may have made: the new, and the partly stored."""
        found = self._matched(memories)
        for place, memory in found.items():
            self._watches[place].recall(memory)
            if cut_logs and memory.get("file_size") is not None:
                _cut_log(self._callbacks[place], memory["file_size"])
        return [
            callback
            for place, callback in enumerate(self._callbacks)
            if not isinstance(callback, keras.callbacks.LearningRateScheduler)
            and (place not in found or (found[place].get("lost") and is_users(callback)))
        ]

    def _matched(self, memories: list[Record]) -> dict[int, Record]:
        found: dict[int, Record] = {}
        left = list(memories)
        # Those with the very same settings first, then those that watch the same metric, then any of the class.
        for parts in (3, 2, 1):
            for place, name in enumerate(self._names):
                fits = (n for n, one in enumerate(left) if _fits(one, self._callbacks[place], name, parts))
                if place not in found and (index := next(fits, None)) is not None:
                    memory = left.pop(index)
                    found[place] = memory if "name" in memory else {"attributes": memory}
        return found


def _fits(memory: Record, callback: keras.callbacks.Callback, name: list, parts: int) -> bool:
    if "name" not in memory:
        return isinstance(callback, next((kind for sign, kind in TELLTALES.items() if sign in memory), ()))
    # What one metric's best was says nothing of another's.
    return memory["name"][:parts] == name[:parts] and (parts > 1 or name[1] is None)


def _settings(callback: keras.callbacks.Callback) -> Record:
    return {name: one for name, one in attributes.public(callback).items() if isinstance(one, attributes.SCALARS)}


def _logged_bytes(callback: keras.callbacks.Callback) -> int | None:
    is_log = isinstance(callback, keras.callbacks.CSVLogger) and os.path.isfile(callback.filename)
    return os.path.getsize(callback.filename) if is_log else None


def _cut_log(logger: keras.callbacks.CSVLogger, size: int) -> None:
    """Epochs after the checkpoint are trained, and logged, again."""
    if (_logged_bytes(logger) or 0) > size:
        os.truncate(logger.filename, size)
    logger.append_header = not _logged_bytes(logger)


@contextmanager
def logs_kept(callbacks: list[keras.callbacks.Callback]) -> Iterator[None]:
    """A `CSVLogger` would empty its file when training begins."""
    with ExitStack() as stack:
        for callback in callbacks:
            if isinstance(callback, keras.callbacks.CSVLogger):
                stack.enter_context(patched(callback, append=True))
        yield


def watch_data(job: Job) -> Watch:
    source = getattr(job.train, "source", None)
    if isinstance(source, tf.data.Dataset):
        return Watch(types.SimpleNamespace(variables=description.variables_of(source)))
    return Watch(source if isinstance(source, keras.utils.PyDataset) else types.SimpleNamespace())


class HookedSettings:
    """What hooks had changed in layers and optimizers when the step was traced. A resumed run skips those hooks."""

    def __init__(self, model: keras.Model) -> None:
        self._owners = [*keras_private.layers_of(model), *all_optimizers(model)]
        self._before = list(map(self._settings, self._owners))

    @staticmethod
    def _settings(owner: object) -> Record:
        found = {name: one for name, one in _settings(owner).items() if name not in identity.INCIDENTAL}
        return found | ({"trainable": owner.trainable} if isinstance(owner, keras.Layer) else {})

    def changes(self) -> list[tuple[int, str, object]]:
        return [
            (place, name, value)
            for place, (owner, before) in enumerate(zip(self._owners, self._before, strict=True))
            for name, value in self._settings(owner).items()
            if before.get(name, value) != value
        ]

    @contextmanager
    def applied_unless_refused(self, changes: list[tuple[int, str, object]]) -> Iterator[None]:
        """Only the step that is traced with them shows whether they are this run's."""
        with ExitStack() as undo:
            for place, name, value in (one for one in changes if one[0] < len(self._owners)):
                owner: Any = self._owners[place]
                if name == "trainable":
                    undo.callback(keras_private.set_trainable, owner, owner.trainable)
                    keras_private.set_trainable(owner, bool(value))
                elif name in vars(owner):
                    undo.callback(vars(owner).__setitem__, name, vars(owner)[name])
                    vars(owner)[name] = value
            yield
            undo.pop_all()
