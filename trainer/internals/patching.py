"""Temporary changes to the user's objects. They last while a step is traced, so the model stays plain Keras."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patched(target: object, **attributes: object) -> Iterator[None]:
    """Writes to `__dict__`, because Keras's `__setattr__` would track the values as part of the model."""
    if missing := [name for name in attributes if not hasattr(target, name)]:
        # Setting it would change nothing, without a word, once a library has renamed it.
        raise AttributeError(f"{target!r} has no attribute {missing[0]} to patch.")
    held = vars(target)
    before = {name: held[name] for name in attributes if name in held}
    held.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            del held[name]
        held.update(before)
