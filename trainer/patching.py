"""Temporary changes to the user's objects. They last while a step is traced, so the model stays plain Keras."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(target: object, **attributes: Any) -> Iterator[None]:
    """Writes to `__dict__`, because Keras's `__setattr__` would track the values as part of the model."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            del own[name]
        own.update(before)
