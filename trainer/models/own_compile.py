"""Models that chose their optimizer and loss themselves: what the config can change in them, and what it cannot."""

import keras

from trainer.config import loading, targets
from trainer.config.schema import ASKED, Config
from trainer.errors import BadInput
from trainer.models.hooks import has_own


def optimizer_keys(config: Config) -> list[str]:
    """Those that the user has set, of the optimizer and its schedule."""
    usual, given = loading.compose([]).optimizer, config.optimizer
    keys = [f"optimizer.{key}" for key in given if given[key] != usual.get(key)] if given else []
    keys = ["optimizer"] if {"optimizer._target_", f"optimizer.{ASKED}"} & set(keys) else keys
    return keys + ["schedule"] * bool(config.schedule.get("_target_"))


def refuse_unused_optimizer(model: keras.Model, config: Config) -> None:
    """Our step uses `model.optimizer`. A model's own step may use others, and then the config's would do nothing."""
    if not has_own(model, "train_step"):
        return
    held = keras.tree.flatten([one for name, one in vars(model).items() if name != "optimizer" and name[0] != "_"])
    has_others = any(isinstance(one, keras.Optimizer) for one in held)
    if has_own(model, "compile"):
        is_used = not has_others and "optimizer" in targets.signature_of(model.compile).parameters
    else:
        code = getattr(model.train_step, "__code__", None)
        is_used = not has_others or code is None or "optimizer" in code.co_names
    if not is_used:
        _refuse(model, optimizer_keys(config), "its train_step has optimizers of its own")


def refuse_unused_objective(model: keras.Model, config: Config) -> None:
    """Only a model's own `compile` knows where its own methods look for a loss or for metrics."""
    for key, value, method in (("loss", config.loss, "compute_loss"), ("metrics", config.metrics, "compute_metrics")):
        if value is not None and (own := [name for name in ("train_step", method) if has_own(model, name)]):
            _refuse(model, [key], f"it has its own compile and {own[0]}")


def _refuse(model: keras.Model, keys: list[str], reason: str) -> None:
    if keys:
        raise BadInput(
            f"{' and '.join(keys)} cannot apply to {type(model).__name__}, since {reason}. "
            "Leave that out, and make it an argument of the model's function, as in +model.learning_rate=0.01."
        )
