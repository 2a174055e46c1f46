"""Values and pairs of values that the types alone do not rule out. `compilation/legality.py` judges plans."""

from dataclasses import asdict

from trainer.aliases import Json
from trainer.config import presets, schema
from trainer.config.schema import Config
from trainer.errors import BadInput, suggest

CHOICES = {
    "distribute.strategy": schema.STRATEGIES,
    "distribute.device": schema.DEVICES,
    "distribute.all_reduce": schema.ALL_REDUCES,
}
POSITIVE = (
    "compile.steps_per_execution",
    "compile.threads",
    "compile.loop_limit",
    "distribute.virtual_devices",
    "distribute.local_workers",
    "distribute.timeout_seconds",
    "train.epochs",
    "train.steps",
    "train.batch_size",
    "train.accumulation_steps",
    "checkpoint.every_steps",
    "checkpoint.every_seconds",
    "checkpoint.keep",
    "profile.steps",
    "optimizer.clipnorm",
    "optimizer.clipvalue",
    "optimizer.global_clipnorm",
)
NOT_NEGATIVE = ("seed", "train.patience", "profile.after_steps", "optimizer.learning_rate", "optimizer.weight_decay")
FRACTIONS = ("data.validation_fraction", "model.dropout", "schedule.warmup_fraction")
# These hold for our own models and sources. A user's function may mean anything by its arguments.
BUILT_IN_CHOICES = {"data.task": ("classification", "regression"), "data.decimal": ("point", "comma")}
BUILT_IN_COUNTS = (
    *(f"model.{key}" for key in ("widths", "filters", "blocks", "width", "depth", "heads", "units", "embedding")),
    "model.lora_rank",
    *(f"data.{key}" for key in ("size", "channels", "length")),
)
LEFT_TO_A_PRESET = ("model.lora_rank", "data.size", "data.length")  # if they are null


def check(config: Config) -> None:
    settings = schema.flatten(asdict(config)).items()
    values = {key: value for key, value in settings if value is not None or key in (*FRACTIONS, *BUILT_IN_COUNTS)}
    if presets.uses_preset(config):
        values = {key: value for key, value in values.items() if value is not None or key not in LEFT_TO_A_PRESET}
    for group in ("model", "data", "schedule"):
        if not str(values.get(f"{group}._target_")).startswith("trainer."):
            values = {key: value for key, value in values.items() if not key.startswith(f"{group}.")}
    for key, value in values.items():
        _check_value(key, value)
    _check_rewrites(config.compile.rewrites)
    for impossible, message in _pairs(config):
        if impossible:
            raise BadInput(message)


def _check_value(key: str, value: Json) -> None:
    number = isinstance(value, int | float) and not isinstance(value, bool)
    choices = (CHOICES | BUILT_IN_CHOICES).get(key)
    if choices and value not in choices:
        raise BadInput(f"{key}={value} is not known. {suggest(str(value), choices)}")
    if key in POSITIVE and not (number and value > 0):
        raise BadInput(f"{key}={value!r} must be a number above 0.")
    if key in NOT_NEGATIVE and not (number and value >= 0):
        raise BadInput(f"{key}={value!r} must be a number, 0 or more.")
    if key in FRACTIONS and not (number and 0 <= value < 1):
        raise BadInput(f"{key}={value!r} must be a number, at least 0 and below 1.")
    counts = value if isinstance(value, list) else [value]
    if key in BUILT_IN_COUNTS and not all(type(count) is int and count > 0 for count in counts):
        raise BadInput(f"{key}={value} must hold whole numbers above 0.")


def _check_rewrites(rewrites: Json) -> None:
    if not isinstance(rewrites, bool | list | None):
        raise BadInput(f"compile.rewrites={rewrites} must be true, false or a list such as [{schema.REWRITES[0]}].")
    for name in rewrites if isinstance(rewrites, list) else ():
        if name not in schema.REWRITES:
            raise BadInput(f"compile.rewrites: {name} is not known. {suggest(str(name), schema.REWRITES)}")


def _pairs(config: Config) -> list[tuple[object, str]]:
    distribute = config.distribute
    clips = [key for key in ("clipnorm", "clipvalue", "global_clipnorm") if config.optimizer.get(key)]
    return [
        (
            presets.uses_preset(config) and config.data.get("_target_") not in presets.SOURCES,
            "model=preset needs data=text for a language model, data=csv for a text classifier, or data=images.",
        ),
        (
            presets.uses_preset(config) and config.model.get("lora_layers") and not config.model.get("lora_rank"),
            "model.lora_layers names the layers that LoRA adapts. Add model.lora_rank=8.",
        ),
        (
            presets.uses_preset(config) and isinstance(config.model.get("lora_rank"), list),
            "model.lora_rank must be one number, such as 8.",
        ),
        (
            distribute.strategy in ("single", "tpu") and (distribute.virtual_devices or 1) > 1,
            "distribute.virtual_devices splits a device among replicas. Add distribute=mirrored.",
        ),
        (
            distribute.local_workers and distribute.strategy != "multi_worker",
            "distribute.local_workers starts several workers. Add distribute=multi_worker.",
        ),
        (
            distribute.devices and distribute.strategy != "mirrored",
            "distribute.devices lists the devices to mirror. Add distribute=mirrored.",
        ),
        (
            distribute.all_reduce not in ("auto", "nccl", "ring") and distribute.strategy == "multi_worker",
            f"distribute.all_reduce={distribute.all_reduce} works within one machine. Use nccl or ring.",
        ),
        (not 0 < distribute.port < 2**16, f"distribute.port={distribute.port} must be from 1 to 65535."),
        (len(clips) > 1, f"optimizer.{' and optimizer.'.join(clips)} exclude each other. Set one."),
    ]
