"""Names for values that Python's types cannot describe, since their structure is the user's."""

from typing import Any

type Nest = Any  # a tensor, or tuples and dicts of them, with None for an optional input that is absent
type Batch = Nest  # `x`, `(x, y)` or `(x, y, sample_weight)`
type Rows = Any  # a count: an int where the shape is static, and otherwise a tensor
type UserData = Any  # as the user gave it: arrays, lists, a `tf.data.Dataset`, a `PyDataset` or a generator
type Json = Any  # plain data, as a config, a summary or a checkpoint's record holds it
type Record = dict[str, Json]
