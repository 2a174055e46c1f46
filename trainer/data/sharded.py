"""One description for data that a user's function has shared out among workers. Each builds its model from it."""

from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np

from trainer.data.examples import Description, Examples
from trainer.devices import Devices
from trainer.errors import BadInput


def described_alike(own: Examples, read_as: Callable[[Description], Examples], devices: Devices) -> Examples:
    """`read_as` encodes this worker's share again, with the task and the classes of a description."""
    if not devices.agree(own.validation is None):
        raise BadInput("Only some workers' shares have validation data. Return it, even if empty, on all or on none.")
    parts = _gathered(own, devices)
    if not parts:
        return replace(own, user_sharded=True)
    # Few rows can look like classes where all of them are amounts, and a share may lack a class.
    task = "regression" if any(part.task == "regression" for _, part in parts) else parts[0][1].task
    names = sorted({name for _, part in parts for name in part.class_names or []}) or None
    if any((part.task, part.class_names) != (task, names) for _, part in parts):
        own = read_as(replace(parts[0][1], task=task, class_names=names))
        parts = _gathered(own, devices)
    return replace(own, description=_joined(parts), user_sharded=True)


def _gathered(own: Examples, devices: Devices) -> list[tuple[int, Description]]:
    """Each share's rows and description. A stream with no batches has none."""
    rows = len(own.train[0]) if own.description and isinstance(own.train, tuple) else 1
    found = devices.all_gather([rows, own.description and asdict(own.description)])
    return [(rows, Description(**fields)) for rows, fields in found if fields]


def _joined(parts: list[tuple[int, Description]]) -> Description:
    rows, descriptions = zip(*parts, strict=True)
    joined = replace(descriptions[0], outputs=max(one.outputs for one in descriptions))
    for name in ("input_shape", "task", "one_hot", "padded"):
        if any(getattr(one, name) != getattr(joined, name) for one in descriptions):
            values = " and ".join(dict.fromkeys(str(getattr(one, name)) for one in descriptions))
            raise BadInput(f"The workers' shares of the data differ in {name}: {values}. Shard one data set by rows.")
    vocabularies = [one.vocabulary for one in descriptions]
    joined.vocabulary = None if None in vocabularies else max(vocabularies)
    if joined.mean is not None:
        means, variances = (
            np.array([one.mean for one in descriptions]),
            np.array([one.variance for one in descriptions]),
        )
        mean = np.average(means, 0, rows)
        joined.mean, joined.variance = mean.tolist(), np.average(variances + (means - mean) ** 2, 0, rows).tolist()
    return joined
