"""Whether a plan can run. Each rule gives its cause and the way round. Nothing here loads TensorFlow."""

from collections.abc import Callable
from dataclasses import dataclass

from trainer.compilation.plan import Plan, Precision, Reach
from trainer.config.schema import Compile, Config
from trainer.errors import BadInput, suggest

# These name no precision themselves: `space.py` settles them by the hardware.
MIXED_ON_GPU, ANY_FAST_PRECISION = "mixed_on_gpu", "auto"


@dataclass(frozen=True)
class Hazards:
    """What `hazards.py` finds in a traced step. Each text is a phrase that names an op and its layer."""

    side_effect: str | None = None  # that another run of the step, or another trace, would repeat
    lost_in_model: tuple[str, ...] = ()  # what XLA would drop or change there
    lost_in_update: tuple[str, ...] = ()
    lost_seeds: tuple[str, ...] = ()  # those of the two that are a stateful draw's
    writes_summaries: bool = False


@dataclass(frozen=True)
class Situation:
    """What is known of a model, its data and its devices before any plan is compiled."""

    device: str  # CPU, GPU or TPU
    replicas: int
    accumulation: int

    own_step: bool
    scales_loss: bool  # the model's optimizer does
    spread: bool  # its weights are on several devices, without a strategy
    synchronized_layer: str | None
    layer_without_xla: str | None
    hazards: Hazards
    deterministic: bool
    recurrent: bool
    has_cudnn_layers: bool
    cudnn_refusal: str | None  # why cuDNN cannot take the data
    prefers_xla: bool  # it was compiled with `jit_compile`
    weights: int
    flops_per_step: float
    forward_bytes: int  # of all results in a replica's forward pass
    logits_bytes: int  # that its largest sparse cross-entropy reads
    micro_batch_obstacle: Callable[[], str | None]  # which walks the graph, and is seldom needed
    attends: bool
    has_blocks: bool  # to recompute
    convolves: bool
    convolution_share: float  # of its FLOPs

    resident: bool  # the data is arrays on the devices
    dense: bool  # and has no strings, ragged or sparse tensors
    static_shapes: bool
    steady_shapes: bool  # static, but for the number of rows
    steps: int  # that the run is expected to take
    later_compiles: float  # what a plan compiles besides its first step, in units of that


def check_config(config: Config) -> None:
    """What is wrong whatever the model and the data are."""
    asked = config.compile
    precisions = [*Precision, MIXED_ON_GPU, ANY_FAST_PRECISION]
    for key, value, known in (("xla_reach", asked.xla_reach, list(Reach)), ("precision", asked.precision, precisions)):
        if value is not None and value not in known:
            raise BadInput(f"compile.{key}={value} is not known. {suggest(value, map(str, known))}")
    if asked.run_eagerly and (asked.jit_compile or asked.xla_reach):
        raise BadInput(
            "compile.run_eagerly and compile.jit_compile exclude each other: XLA needs a graph. "
            "Use compile=eager or compile=xla."
        )
    if asked.jit_compile is False and asked.xla_reach:
        raise BadInput("compile.xla_reach needs XLA, but compile.jit_compile is false. Use compile=xla.")
    if asked.kernels and asked.rewrites in (False, []):
        raise BadInput("compile.kernels=true works through rewrites, which compile.rewrites switches off. Drop one.")
    if asked.kernels and asked.xla_reach in (Reach.STEP, Reach.BLOCK):
        raise BadInput(
            f"compile.xla_reach={asked.xla_reach} gives XLA the whole model, so compile.kernels=true cannot apply. "
            "Use compile.xla_reach=update."
        )
    _check_memory_keys(asked)
    if config.distribute.strategy == "tpu" and (asked.run_eagerly or asked.jit_compile is False):
        raise BadInput("distribute=tpu runs only under XLA. Use compile=xla.")


def _check_memory_keys(asked: Compile) -> None:
    patterns = asked.recompute if isinstance(asked.recompute, list) else [asked.recompute]
    if not (isinstance(asked.recompute, bool | None) or all(isinstance(one, str) for one in patterns)):
        raise BadInput(f"compile.recompute={asked.recompute} must be true, false or patterns such as [block_*].")
    for key in ("memory_limit_mb", "micro_batches"):
        if (value := getattr(asked, key)) is not None and value < 1:
            raise BadInput(f"compile.{key}={value} must be a number above 0.")


def obstacle(plan: Plan, here: Situation) -> str | None:
    """Why this plan cannot run here, and the way round, if that is known without trying."""
    several = here.replicas > 1
    seed = next((one for one in dropped(plan, here) if one in here.hazards.lost_seeds), None)
    against_splitting = plan.savings.micro_batches > 1 and here.micro_batch_obstacle()
    rules: list[tuple[object, str | None]] = [
        (
            plan.loop_in_xla and (several or here.accumulation * plan.savings.micro_batches > 1 or not here.resident),
            "compile.xla_reach=block needs arrays that fit on one device, and no accumulation or micro-batches. "
            "Use compile.xla_reach=step.",
        ),
        (
            plan.run_eagerly and plan.savings.chosen(),
            f"compile.{next(iter(plan.savings.chosen()), '')} works on a traced step. Use compile=graph.",
        ),
        (
            plan.savings.recompute is True and not here.has_blocks,
            "compile.recompute=true finds no repeated layer that holds other layers. "
            "Name the layers, as in compile.recompute=[block_*].",
        ),
        (
            plan.savings.recompute and here.hazards.side_effect,
            f"compile.recompute would repeat {here.hazards.side_effect}. Leave it out.",
        ),
        (
            against_splitting,
            f"compile.micro_batches would change the result, since {against_splitting}. Leave it out.",
        ),
        (
            here.own_step and several and plan.jit_compile,
            "XLA on several replicas cannot run the model's own train_step, which sums gradients across them. "
            "Use compile=graph or distribute=single.",
        ),
        (
            here.own_step and plan.has_regions,
            "compile.xla_reach=update cannot reach into the model's own train_step. Use compile.xla_reach=step.",
        ),
        (
            here.own_step and plan.scales_loss and not here.scales_loss,
            "mixed_float16 needs loss scaling, which the model's own train_step must do itself. "
            "Compile it with a LossScaleOptimizer, or use compile.precision=mixed_bfloat16.",
        ),
        (
            several and here.synchronized_layer and plan.jit_compile and not plan.has_regions,
            f"XLA cannot compile the synchronized BatchNormalization {here.synchronized_layer}, "
            "which waits for the other replicas. Use compile=graph, or compile.xla_reach=update.",
        ),
        (
            plan.model_in_xla and not here.dense,
            "XLA cannot take string, ragged or sparse inputs. Use compile=graph, or compile.xla_reach=update.",
        ),
        (
            plan.jit_compile and here.spread,
            "XLA cannot compile a model whose weights are on several devices. Use compile=graph.",
        ),
        (
            here.deterministic and seed,
            f"XLA ignores {seed}, so the run cannot be deterministic. "
            "Use compile=graph, or draw with keras.random and a SeedGenerator.",
        ),
        (here.cudnn_refusal and not plan.model_in_xla, here.cudnn_refusal),
        (
            plan.precision is Precision.BFLOAT16_PRODUCTS
            and not (plan.kernels or (plan.model_in_xla and "flat_dense" in plan.rewrites)),
            "compile.precision=bfloat16_products works in rewritten layers on a CPU, under XLA or on our kernels. "
            "Use compile=xla compile.rewrites=true, or compile.kernels=true.",
        ),
        (
            here.device == "TPU" and not (plan.xla_reach is Reach.STEP and here.static_shapes),
            "A TPU needs compile=xla and static shapes. Batch a tf.data.Dataset with drop_remainder=True.",
        ),
    ]
    return next((message for blocked, message in rules if blocked), None)


def dropped(plan: Plan, here: Situation) -> tuple[str, ...]:
    """What a graph would do, and this plan does not."""
    hazards = here.hazards
    return hazards.lost_in_model * plan.model_meets_xla + hazards.lost_in_update * plan.jit_compile


def drawback(plan: Plan, here: Situation, alternatives: list[Reach | None]) -> str | None:
    """Why a plan that could run is not worth compiling. One without alternatives is tried whatever we expect of it."""
    if plan.jit_compile and None in alternatives:
        if not here.steady_shapes:
            return "XLA would compile anew for each shape of the data"
        if plan.model_in_xla and here.layer_without_xla:
            return f"layer {here.layer_without_xla} does not support XLA"
        if lost := dropped(plan, here):
            return f"XLA would lose {lost[0]}"
    if alternatives and here.device == "CPU" and plan.loop_in_xla and here.convolves:
        return "inside an XLA loop, CPU convolutions run without their fast kernels"
    return None
