"""Names for values that Python's types cannot describe, since their structure is the user's."""

from typing import Any, TypeAlias

Nest: TypeAlias = Any  # a tensor, or tuples and dicts of them, with None for an optional input that is absent
Batch: TypeAlias = Nest  # `x`, `(x, y)` or `(x, y, sample_weight)`
Rows: TypeAlias = Any  # a count: an int where the shape is static, and otherwise a tensor
UserData: TypeAlias = Any  # as the user gave it: arrays, lists, a `tf.data.Dataset`, a `PyDataset` or a generator
Json: TypeAlias = Any  # plain data, as a config, a summary or a checkpoint's record holds it
Record: TypeAlias = dict[str, Json]
