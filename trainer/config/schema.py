"""Every config key, with its type and default. docs/configuration.md says what each means."""

from dataclasses import dataclass, field
from typing import Any

REWRITES = (
    "fused_batch_norm",
    "fused_layer_norm",
    "flat_dense",
    "fused_attention",
    "hoisted_recurrence",
    "pool_first",
    "thrifty_dropout",
    "direct_convolution",
    "fused_activation",
    "fused_group_norm",
    "direct_resampling",
    "fused_rotary",
    "keras_ops",
)
ASKED = "_asked_"  # marks an optimizer that the user chose although it is the default
STRATEGIES = ("single", "mirrored", "multi_worker", "tpu")
DEVICES = ("auto", "cpu", "gpu")
ALL_REDUCES = ("auto", "nccl", "ring", "hierarchical_copy", "one_device")


@dataclass
class Grappler:
    """TensorFlow's graph passes, under its own names. A null leaves its default."""

    constant_folding: bool | None = None
    remapping: bool | None = None
    pruning: bool | None = None
    common_subexpressions: bool | None = None
    arithmetic_optimization: bool | None = None
    dependency_optimization: bool | None = None
    layout_optimizer: bool | None = None
    loop_optimization: bool | None = None
    function_optimization: bool | None = None
    shape_optimization: bool | None = None
    debug_stripper: bool | None = None
    scoped_allocator_optimization: bool | None = None
    pin_to_host_optimization: bool | None = None
    implementation_selector: bool | None = None


@dataclass
class Compile:
    measure: bool = False
    run_eagerly: bool | None = None
    jit_compile: bool | None = None
    xla_reach: str | None = None
    steps_per_execution: int | None = None
    rewrites: Any = None
    kernels: bool | None = None
    precision: str | None = None
    keep_float32: list[str] = field(default_factory=list)
    memory_limit_mb: int | None = None
    chunked_loss: bool | None = None
    blockwise_attention: bool | None = None
    recompute: Any = None
    micro_batches: int | None = None
    tf32: bool | None = None
    grappler: Grappler = field(default_factory=Grappler)
    loop_limit: int = 256
    threads: int | None = None
    xla_flags: str | None = None
    cache_dir: str | None = None


@dataclass
class Distribute:
    strategy: str = "single"
    device: str = "auto"
    devices: list[str] | None = None
    virtual_devices: int | None = None
    all_reduce: str = "auto"
    local_workers: int | None = None
    timeout_seconds: float = 120.0
    port: int = 8888
    tpu: str = "local"


@dataclass
class Train:
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    accumulation_steps: int | None = None
    shuffle: bool | None = None
    initial_weights: str | None = None
    freeze: list[str] = field(default_factory=list)
    monitor: str = "val_loss"
    patience: int | None = None
    keep_best: bool | None = None


@dataclass
class Checkpoint:
    enabled: bool = True
    every_steps: int | None = None
    every_seconds: float = 300.0
    keep: int = 2


@dataclass
class Profile:
    enabled: bool = False
    after_steps: int = 10
    steps: int = 10


@dataclass
class Config:
    """Everything that a run is asked to do."""

    model: Any = field(default_factory=dict)
    data: Any = field(default_factory=dict)
    optimizer: Any = field(default_factory=dict)
    schedule: Any = field(default_factory=dict)
    loss: Any = None
    metrics: Any = None
    callbacks: Any = None
    imports: list[str] = field(default_factory=list)
    compile: Compile = field(default_factory=Compile)
    distribute: Distribute = field(default_factory=Distribute)
    train: Train = field(default_factory=Train)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    profile: Profile = field(default_factory=Profile)
    seed: int | None = None
    deterministic: bool = False
    run_dir: str | None = None


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted names, as an override spells them."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
