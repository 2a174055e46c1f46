"""The one value that holds every compile choice."""

from dataclasses import asdict, dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Plan:
    run_eagerly: bool = False
    xla_reach: str | None = None
    rewrites: tuple[str, ...] = ()
    precision: str | None = None  # None leaves each layer its own
    keep_float32: tuple[str, ...] = ()
    grappler: tuple[tuple[str, bool], ...] = ()
    loop_limit: int | None = None  # of a Python `while` on tensors, under XLA
    steps_per_execution: int | None = None  # None sizes blocks by time

    @property
    def jit_compile(self) -> bool:
        return self.xla_reach is not None

    @property
    def model_in_xla(self) -> bool:
        """Whether XLA must compile every op of the model."""
        return self.xla_reach in ("step", "block")

    @property
    def mode(self) -> str:
        return "eager" if self.run_eagerly else f"XLA {self.xla_reach}" if self.xla_reach else "graph"

    def __str__(self) -> str:
        rewrites = f"rewrites {' '.join(self.rewrites)}" if self.rewrites else None
        passes = [f"{name} {'on' if enabled else 'off'}" for name, enabled in self.grappler]
        return ", ".join(filter(None, [self.mode, self.precision, rewrites, *passes]))

    def overrides(self) -> list[str]:
        """The command-line overrides that pin this plan."""
        pins = [f"compile={'eager' if self.run_eagerly else 'xla' if self.xla_reach else 'graph'}"]
        chosen = {
            "xla_reach": self.xla_reach,
            "rewrites": f"[{','.join(self.rewrites)}]" if self.rewrites else None,
            "precision": self.precision,
        }
        return pins + [f"compile.{key}={value}" for key, value in chosen.items() if value]

    def measured(self) -> dict[str, Any]:
        """The choices that tuning makes, in a form that JSON keeps."""
        return {key: asdict(self)[key] for key in ("xla_reach", "rewrites", "precision")}

    def with_measured(self, choices: dict[str, Any]) -> "Plan":
        return replace(
            self, xla_reach=choices["xla_reach"], rewrites=tuple(choices["rewrites"]), precision=choices["precision"]
        )
