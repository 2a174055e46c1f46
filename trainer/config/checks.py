"""Values and pairs of values that the types alone do not rule out. `compilation/legality.py` judges plans."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

from trainer.aliases import Json, Record
from trainer.config import presets, schema
from trainer.config.schema import Config
from trainer.errors import BadInput, suggest

LARGEST_FLOAT = 3e38  # about, in float32
LARGEST_COUNT = 2**31 - 1


@dataclass(frozen=True)
class Rule:
    """What a value must be, as a test and in words."""

    holds: Callable[[Json], bool]
    words: str

    def or_null(self) -> Rule:
        return Rule(lambda value: value is None or self.holds(value), self.words)

    def or_list(self, words: str, lengths: range = range(LARGEST_COUNT)) -> Rule:
        def holds(value: Json) -> bool:
            if isinstance(value, list):
                return len(value) in lengths and all(map(self.holds, value))
            return self.holds(value)

        return Rule(holds, words)


def _whole(least: int, most: int = LARGEST_COUNT) -> Rule:
    start = "above 0" if least == 1 else f"from {least}"
    return Rule(lambda value: type(value) is int and least <= value <= most, f"a whole number {start}, up to {most}")


def _number(within: Callable[[float], bool], words: str) -> Rule:
    return Rule(lambda value: type(value) in (int, float) and abs(value) < LARGEST_FLOAT and within(value), words)


POSITIVE = _number(lambda value: value > 0, "a number above 0 that float32 can hold")
NOT_NEGATIVE = _number(lambda value: value >= 0, "a number, 0 or more, that float32 can hold")
FRACTION = _number(lambda value: 0 <= value < 1, "a number, at least 0 and below 1")
UP_TO_ONE = _number(lambda value: 0 <= value <= 1, "a number from 0 to 1")
SWITCH = Rule(lambda value: value in (None, True, False), "true or false")
TEXT = Rule(lambda value: isinstance(value, str) and bool(value), "a name")
NAME = Rule(lambda value: type(value) in (str, int, float, bool), "one name or path")  # a column may be called 7
NAMES = NAME.or_list("a name, or a list of names such as [a,b]").or_null()
# Beyond these, shapes overflow or building never ends. What merely does not fit in memory is told so later.
SIZE, LAYERS, SIDE, DEVICES = _whole(1, 2**24), _whole(1, 10_000), _whole(1, 2**14), _whole(1, 4096)
SIZES = f"a list of whole numbers above 0, up to {2**24}, such as [64,32]"

CHOICES = {
    "distribute.strategy": schema.STRATEGIES,
    "distribute.device": schema.DEVICES,
    "distribute.all_reduce": schema.ALL_REDUCES,
    "data.task": ("classification", "regression"),
    "data.decimal": ("point", "comma"),
}
# The schema has settled these keys' types, and which of them may be null.
RANGES = {
    ("seed",): _whole(0, 2**32 - 1),  # NumPy's limit
    ("train.epochs",): _whole(1, 10**12),  # a schedule counts their steps in int64
    ("train.steps", "checkpoint.every_steps", "checkpoint.keep"): _whole(1, 2**62),
    ("train.patience", "profile.after_steps"): _whole(0, 2**63 - 1),
    ("train.batch_size", "train.accumulation_steps", "profile.steps"): _whole(1),
    ("compile.steps_per_execution", "compile.loop_limit"): _whole(1),
    ("compile.threads", "distribute.virtual_devices", "distribute.local_workers"): DEVICES,
    ("distribute.timeout_seconds", "checkpoint.every_seconds"): Rule(lambda value: value > 0, "a number above 0"),
}
ARGUMENTS = {
    ("model.widths",): SIZE.or_list(SIZES),
    ("model.filters",): SIZE.or_list(SIZES, range(1, LARGEST_COUNT)),
    ("model.width", "model.heads", "model.units", "model.embedding", "model.lora_rank", "data.length"): SIZE,
    ("model.blocks", "model.depth"): LAYERS,
    ("model.hidden",): _whole(0, 2**24).or_null(),
    ("model.dropout", "data.validation_fraction", "schedule.warmup_fraction"): FRACTION,
    ("model.name", "model.path", "data.name", "data.path", "data.target"): NAME,
    ("model.weights",): TEXT.or_null(),
    ("model.lora_layers", "data.ignore", "data.categorical", "data.text"): NAMES,
    ("data.missing",): NAME.or_list("a value, or a list of values such as [NA,-999]").or_null(),
    tuple(f"data.{key}" for key in ("drop_unlabelled", "balance_classes", "header", "day_first", "match_case")): SWITCH,
    ("data.encoding",): TEXT,
    ("data.size",): SIDE.or_list(f"one or two whole numbers above 0, up to {2**14}, such as [64,48]", range(1, 3)),
    ("data.channels",): _whole(1, 4),
    ("data.augment", "data.splits", "optimizer.nesterov", "optimizer.use_ema", "optimizer.amsgrad"): SWITCH,
    ("schedule.final_fraction",): NOT_NEGATIVE,
    ("optimizer.learning_rate", "optimizer.weight_decay", "optimizer.epsilon"): NOT_NEGATIVE.or_null(),
    ("optimizer.clipnorm", "optimizer.clipvalue", "optimizer.global_clipnorm"): POSITIVE.or_null(),
    tuple(f"optimizer.{key}" for key in ("momentum", "ema_momentum", "beta_1", "beta_2", "rho")): UP_TO_ONE.or_null(),
    ("optimizer.gradient_accumulation_steps",): _whole(1).or_null(),
}
RULES = {key: rule for keys, rule in ARGUMENTS.items() for key in keys}
RULES |= {key: rule.or_null() for keys, rule in RANGES.items() for key in keys}
# The rules hold for these functions. A user's own may mean anything by its arguments.
OURS = {"model": "trainer.", "data": "trainer.", "schedule": "trainer.", "optimizer": "keras."}
LEFT_TO_A_PRESET = ("model.lora_rank", "data.size", "data.length")  # if they are null
LISTS = ("model.widths", "model.filters", "data.ignore", "data.categorical")


def check(config: Config) -> None:
    """It also gives each value the form that its function takes, where the meaning is plain."""
    arguments = _arguments(config)
    settings = {key: value for key, value in asdict(config).items() if key not in OURS}
    for key, value in (schema.flatten(settings) | arguments).items():
        if not (value is None and key in LEFT_TO_A_PRESET and presets.uses_preset(config)):
            _check_value(key, value)
    for key, value in arguments.items():
        group, _, name = key.partition(".")
        getattr(config, group)[name] = _as_meant(key, value)
    _check_rewrites(config.compile.rewrites)
    for key, value, example in (("loss", config.loss, "mse"), ("metrics", config.metrics, "[accuracy]")):
        if not _names_or_targets(value) or (key == "loss" and value == []):
            raise BadInput(f"{key}={_spelled(value)} must hold names or _target_s, such as {key}={example}.")
    for impossible, message in _pairs(config):
        if impossible:
            raise BadInput(message)


def _arguments(config: Config) -> Record:
    """Those that we know the meaning of, by their dotted names. What is built from a `_target_` is not judged."""
    found: Record = {}
    for group, prefix in OURS.items():
        node = getattr(config, group)
        if not isinstance(node, dict):
            raise BadInput(f"{group} must be one of the group's options. trainer --help lists them.")
        target = node.get("_target_")
        if node and not (TEXT.holds(target) or (group == "schedule" and target is None)):
            raise BadInput(f"{group}._target_={_spelled(target)} must name a function or class, as module.name.")
        if target and target.startswith(prefix):
            built = [key for key, value in node.items() if isinstance(value, dict) and "_target_" in value]
            found |= {f"{group}.{key}": value for key, value in node.items() if key not in built}
    return found


def _as_meant(key: str, value: Json) -> Json:
    if key in LISTS and not isinstance(value, list):
        return [] if value is None else [value]
    if key == "data.size" and isinstance(value, list) and len(value) == 1:
        return value * 2
    # Keras hands a rate on as it is, and TensorFlow has no integers this large.
    is_rate = key in RULES and key.startswith(("optimizer.", "schedule.")) and type(value) is int
    return float(value) if is_rate and value > LARGEST_COUNT else value


def _spelled(value: Json) -> str:
    return "null" if value is None else repr(value)


def _check_value(key: str, value: Json) -> None:
    if key in CHOICES and value is not None and value not in CHOICES[key]:
        raise BadInput(f"{key}={value} is not known. {suggest(str(value), CHOICES[key])}")
    if key in RULES and not RULES[key].holds(value):
        raise BadInput(f"{key}={_spelled(value)} must be {RULES[key].words}.")


def _names_or_targets(value: Json) -> bool:
    """Lists and mappings go by a model's outputs, of which one may have none."""
    if isinstance(value, dict):
        return "_target_" in value or "class_name" in value or _names_or_targets(list(value.values()))
    return all(map(_names_or_targets, value)) if isinstance(value, list) else isinstance(value, str | None)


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
        (
            str(config.optimizer.get("_target_")).startswith("keras.")
            and config.optimizer.get("learning_rate") is None
            and str(config.schedule.get("_target_") or "trainer.").startswith("trainer."),
            "optimizer.learning_rate=null must be a number, such as 0.001.",
        ),
        (len(clips) > 1, f"optimizer.{' and optimizer.'.join(clips)} exclude each other. Set one."),
    ]
