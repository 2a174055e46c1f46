"""What was inferred from the data, for a run's header."""

from collections.abc import Sized

from trainer.aliases import UserData
from trainer.data.batches import leaves_of
from trainer.data.examples import Description, Examples
from trainer.reports import text

NAMED_CLASSES = 10


def data_lines(examples: Examples) -> dict[str, str]:
    """By their labels."""
    lines = {"task": _task(examples.description)} if examples.description else {}
    train, validation = _count(examples.train), _count(examples.validation)
    if train:
        held_out = "none" if examples.validation is None else validation and f"{validation:,}"
        lines["examples"] = f"{train:,} to train on" + (f", {held_out} to validate on" if held_out else "")
    return lines | examples.inferred


def _count(part: UserData) -> int | None:
    if isinstance(part, tuple):
        return len(leaves_of(part[1:] or part)[0])
    return len(part) if hasattr(part, "batched") and isinstance(part, Sized) else None


def _task(data: Description) -> str:
    target = f" of {data.encoding['target']}" if "target" in data.encoding else ""
    if data.task == "next_token":
        return "a token for each position" + (f", out of {data.outputs:,}" if data.outputs > 1 else "")
    if data.task == "regression":
        if data.outputs > 1 or not (data.target_mean and data.target_scale):
            return f"regression{target}, {data.outputs:,} number{'s' * (data.outputs > 1)} per example"
        mean, scale = text.number(data.target_mean[0]), text.number(data.target_scale[0])
        return f"regression{target}, with mean {mean} and standard deviation {scale}"
    names = data.class_names or list(map(str, range(data.outputs)))
    if data.target_mean:
        names = [f"{name} ({share:.0%})" for name, share in zip(names, data.target_mean, strict=True)]
    listed = ", ".join(names[:NAMED_CLASSES]) + ", ..." * (len(names) > NAMED_CLASSES)
    return f"classification{target}, {data.outputs:,} classes{', weighted alike' * bool(data.class_weights)}: {listed}"
