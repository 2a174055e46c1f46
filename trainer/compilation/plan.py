"""The one value that holds every compile choice."""

from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum

from trainer.aliases import Record


class Reach(StrEnum):
    """How much XLA compiles, from the least to the most. A plan without XLA has none."""

    UPDATE = "update"  # the optimizer, and the regions that rewrites mark
    CLUSTERS = "clusters"  # whatever TensorFlow's auto-clustering picks
    STEP = "step"  # each replica's step
    BLOCK = "block"  # the loop over steps, with its gathering


class Precision(StrEnum):
    """Keras's policies, and one of our own."""

    FLOAT32 = "float32"
    MIXED_FLOAT16 = "mixed_float16"
    MIXED_BFLOAT16 = "mixed_bfloat16"
    BFLOAT16_PRODUCTS = "bfloat16_products"  # every layer is float32, and only the rewrites round

    @property
    def policy(self) -> str:
        return (Precision.FLOAT32 if self is Precision.BFLOAT16_PRODUCTS else self).value


def compile_group(run_eagerly: bool | None, jit_compile: bool | None) -> str:
    """The option of the config group `compile` that makes these choices."""
    return "eager" if run_eagerly else "xla" if jit_compile else "graph"


def mode_label(run_eagerly: bool | None, xla_reach: str | None, jit_compile: bool | None) -> str:
    group = compile_group(run_eagerly, jit_compile)
    return f"XLA {xla_reach or ''}".strip() if group == "xla" else group


@dataclass(frozen=True)
class Savings:
    """The ways in which a step holds less memory, under the names of their config keys. None changes its result."""

    chunked_loss: bool = False
    blockwise_attention: bool = False
    recompute: bool | tuple[str, ...] = False  # the repeated blocks, or patterns of layer names
    micro_batches: int = 1

    @staticmethod
    def of(settings: Record) -> Savings:
        """From a config's or a checkpoint's values. One that is missing or null is off."""
        given = {name: value for name in vars(Savings()) if (value := settings.get(name))}
        if isinstance(patterns := given.get("recompute"), str | list):
            given["recompute"] = (patterns,) if isinstance(patterns, str) else tuple(patterns)
        return Savings(**given)

    def chosen(self) -> Record:
        return {name: value for name, value in vars(self).items() if value != getattr(Savings(), name)}

    def labels(self) -> list[str]:
        chosen = self.chosen()
        return [
            f"{chosen[name]} micro-batches" if name == "micro_batches" else name.replace("_", " ") for name in chosen
        ]


@dataclass(frozen=True)
class Plan:
    """How to run the step. `space.py` makes plans, `legality.py` judges them, and `compiler.py` carries one out."""

    run_eagerly: bool = False
    xla_reach: Reach | None = None
    rewrites: tuple[str, ...] = ()
    kernels: bool = False  # whether the rewrites may use our CPU kernels
    precision: Precision | None = None  # None leaves each layer its own
    keep_float32: tuple[str, ...] = ()
    grappler: tuple[tuple[str, bool], ...] = ()
    loop_limit: int | None = None  # of a Python `while` on tensors, under XLA
    steps_per_execution: int | None = None  # None sizes blocks by time
    savings: Savings = field(default_factory=Savings)

    def __post_init__(self) -> None:
        # Configs and stored runs spell these as text.
        for name, kind in (("xla_reach", Reach), ("precision", Precision)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, kind(value))

    @property
    def jit_compile(self) -> bool:
        return self.xla_reach is not None

    @property
    def loop_in_xla(self) -> bool:
        return self.xla_reach is Reach.BLOCK

    @property
    def model_in_xla(self) -> bool:
        """Whether XLA must compile every op of the model."""
        return self.xla_reach in (Reach.STEP, Reach.BLOCK)

    @property
    def model_meets_xla(self) -> bool:
        """Whether XLA may compile any op of the model as it is written."""
        return self.model_in_xla or self.xla_reach is Reach.CLUSTERS

    @property
    def has_regions(self) -> bool:
        """Whether the model stays a graph, of which XLA compiles marked parts."""
        return self.xla_reach is Reach.UPDATE

    @property
    def update_in_xla(self) -> bool:
        return self.has_regions or self.model_in_xla

    @property
    def update_on_kernels(self) -> bool:
        return self.kernels and not (self.jit_compile or self.run_eagerly)

    @property
    def scales_loss(self) -> bool:
        return self.precision is Precision.MIXED_FLOAT16

    @property
    def complexity(self) -> tuple[bool, int, bool, bool]:
        """Of two plans that are as fast, the one with less is kept."""
        return (self.precision is not None, [None, *Reach].index(self.xla_reach), bool(self.rewrites), self.kernels)

    def as_compiled(self) -> Plan:
        """How many steps a call runs is an argument, and no part of the compiled program."""
        return self if self.steps_per_execution is None else replace(self, steps_per_execution=None)

    def runs_as(self, other: Plan) -> bool:
        return self.as_compiled() == other.as_compiled()

    def per_step(self) -> Plan:
        """With the model under XLA, and the loop outside it."""
        return replace(self, run_eagerly=False, xla_reach=Reach.STEP, kernels=False)

    def as_graph(self) -> Plan:
        """With the model outside XLA, where Grappler sees it."""
        precision = None if self.precision is Precision.BFLOAT16_PRODUCTS and not self.kernels else self.precision
        return replace(
            self, run_eagerly=False, xla_reach=Reach.UPDATE if self.has_regions else None, precision=precision
        )

    @property
    def mode(self) -> str:
        return mode_label(self.run_eagerly, self.xla_reach, self.jit_compile)

    def __str__(self) -> str:
        rewrites = f"rewrites {' '.join(self.rewrites)}" if self.rewrites else None
        passes = [f"{name} {'on' if enabled else 'off'}" for name, enabled in self.grappler]
        choices = [self.mode, self.precision, rewrites, "kernels" * self.kernels, *self.savings.labels(), *passes]
        return ", ".join(filter(None, choices))

    def overrides(self) -> list[str]:
        """The command-line overrides that pin this plan."""
        chosen = self.measured() | {"rewrites": f"[{','.join(self.rewrites)}]" if self.rewrites else None}
        chosen["kernels"] = "true" * self.kernels
        for name, value in self.savings.chosen().items():
            chosen[name] = f"[{','.join(value)}]" if isinstance(value, tuple) else str(value).lower()
        pins = [f"compile.{key}={value}" for key, value in chosen.items() if value]
        return [f"compile={compile_group(self.run_eagerly, self.jit_compile)}", *pins]

    def measured(self) -> Record:
        """The choices that tuning makes, in a form that JSON keeps."""
        return {key: asdict(self)[key] for key in ("xla_reach", "rewrites", "precision", "kernels")}

    def with_measured(self, choices: Record) -> Plan:
        return replace(
            self,
            xla_reach=choices["xla_reach"],
            rewrites=tuple(choices["rewrites"]),
            precision=choices["precision"],
            kernels=bool(choices.get("kernels")),  # a checkpoint of format 1 may lack it
        )
