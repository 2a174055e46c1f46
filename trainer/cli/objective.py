"""What Optuna's sweeper needs: which way the monitored metric improves, and failures that it can take."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, ListConfig, OmegaConf

from trainer.aliases import Json
from trainer.config.targets import short_name
from trainer.errors import BadInput
from trainer.reports import text

PLUGIN = "hydra_plugins.hydra_optuna_sweeper"
RESULTS = "optimization_results.yaml"
# By name, since asking a Keras metric would start TensorFlow on the devices that the jobs need. The first match counts.
DIRECTIONS = {
    "minimize": r"loss|error|entropy|hinge|divergence|poisson|cosh|huber|perplexity|false_?(pos|neg)"
    r"|(?<![a-z])(r?ms[l]?e|map?e|kld)(?![a-z])",
    "maximize": r"accuracy|precision|recall|f1|f_?beta|io_?u|r2|sensitivity|specificity|similarity|correlation"
    r"|true_?(pos|neg)|(?<![a-z])(acc|auc|dice|bleu|rouge)(?![a-z])",
}


def direction(monitor: str, metrics: Json = None) -> str:
    name = monitor.removeprefix("val_")
    listed = metrics if isinstance(metrics, list | ListConfig) else [metrics]
    # A metric that the config has renamed is known by its class.
    classes = [short_name(one.get("_target_")) for one in listed if hasattr(one, "get") and one.get("name") == name]
    for word in (*classes, name):
        for way, pattern in DIRECTIONS.items():
            if re.search(pattern, word.lower()):
                return way
    raise BadInput(
        f"It is not clear whether train.monitor={monitor} should rise or fall. "
        "Check the name, or add hydra.sweeper.direction=maximize or minimize."
    )


def follow_the_monitor() -> None:
    """As the sweeper's own default, so that the user's direction wins from the command line and from any file."""
    Plugins.instance()  # has the installed plugins store their configs
    store = ConfigStore.instance()
    if "optuna.yaml" in store.list("hydra/sweeper"):
        OmegaConf.register_new_resolver("direction", direction, replace=True)
        stored = store.load("hydra/sweeper/optuna.yaml")
        stored.node.direction = "${direction:${train.monitor},${metrics}}"
        store.store("optuna", stored.node, stored.group, stored.package, stored.provider)


def is_optuna(sweeper: DictConfig) -> bool:
    return str(sweeper.get("_target_")).startswith(PLUGIN)


def allow_failed_trials() -> None:
    """For the process that runs the sweeper."""
    import optuna

    # Each failed job has said why. The sweeper would add that None is no number.
    logging.getLogger(PLUGIN).setLevel(logging.CRITICAL)
    # A grid calls this after its last trial. It always raises under the sweeper, which forgives that only on success.
    optuna.Study.stop = lambda self: None  # type: ignore[method-assign]


@contextmanager
def perhaps_without_a_best() -> Iterator[None]:
    """Optuna raises when it is asked for the best of no trials. `best_line` says so instead."""
    try:
        yield
    except ValueError as error:
        if "No trials are completed" not in str(error) and "Record does not exist" not in str(error):
            raise


def best_line(folder: Path, monitor: str) -> str:
    """The sweeper writes its result to a file, and to a log that is switched off."""
    if not (folder / RESULTS).exists():
        return "best     none, as no trial gave a value"
    best = yaml.safe_load((folder / RESULTS).read_text(encoding="utf-8"))
    settings = " ".join(f"{key}={value}" for key, value in best["best_params"].items())
    return f"best     {monitor} {text.number(best['best_value'])} with {settings}"
