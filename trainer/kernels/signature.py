"""An op's tensors and sizes, read from one line of text.

In `x[n c] bias[c]? -> y[n c] | tables[threads length]:int64`, the inputs come before the arrow and scratch memory after
the bar. A name in brackets is a size, which must be the same wherever it stands. An input with a question mark may be
left out. The type is float32 unless it is named. An input of the type `variable` is a float32 variable of any shape,
which the op sees as a vector, and changes in place.
"""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

_TENSOR = re.compile(r"(\w+)\[([\w ]*)\](\?)?(?::(\w+))?")


class Tensor(NamedTuple):
    name: str
    axes: list[str]
    optional: bool
    dtype: str

    @property
    def is_variable(self) -> bool:
        return self.dtype == "variable"


@dataclass(frozen=True)
class Signature:
    """What the compiled op and its caller agree on."""

    name: str
    text: str
    own_settings: str = ""  # whole numbers that the caller gives, as names with spaces between

    def _part(self, place: int) -> list[Tensor]:
        found = _TENSOR.findall([*re.split(r"->|\|", self.text), ""][place])
        return [Tensor(name, axes.split(), bool(mark), dtype or "float32") for name, axes, mark, dtype in found]

    @functools.cached_property
    def inputs(self) -> list[Tensor]:
        return self._part(0)

    @functools.cached_property
    def results(self) -> list[Tensor]:
        return self._part(1)

    @functools.cached_property
    def outputs(self) -> list[Tensor]:
        """Scratch memory is an output that nothing reads, so TensorFlow allocates it, counts it and frees it."""
        return self.results + self._part(2)

    @property
    def tensors(self) -> list[Tensor]:
        return self.inputs + self.outputs

    @property
    def settings(self) -> list[str]:
        return ["threads", *self.own_settings.split()]

    @property
    def given_sizes(self) -> list[str]:
        return list(dict.fromkeys(self.settings + [axis for one in self.inputs for axis in one.axes]))

    @property
    def sizes(self) -> list[str]:
        """The given ones, and then those that the op works out."""
        return list(dict.fromkeys(self.given_sizes + [axis for one in self.outputs for axis in one.axes]))
