"""From overrides or a saved file to a checked `Config`."""

import copy
import functools
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.aliases import Record
from trainer.config import presets
from trainer.config.checks import check
from trainer.config.environment import as_literal
from trainer.config.names import slug
from trainer.config.schema import ASKED, Config, flatten
from trainer.errors import BadInput, suggest
from trainer.internals import hydra_private

_PACKAGE = Path(__file__).parent.parent
# The wheel carries conf/ inside the package; a checkout has it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
EXPERIMENT_REMEDY = "Write +experiment=NAME, and start that file with the line: # @package _global_"
_UNIQUE = secrets.token_hex(2)


def register() -> None:
    """Tell Hydra of the schema, and of the resolvers that conf/config.yaml uses."""
    ConfigStore.instance().store(name="schema", node=Config)
    OmegaConf.register_new_resolver("slug", slug, replace=True)
    OmegaConf.register_new_resolver("unique", lambda: _UNIQUE, replace=True)
    OmegaConf.register_new_resolver("either", lambda first, second: first or second, replace=True)
    OmegaConf.register_new_resolver("if_set", lambda value, then, other: then if value else other, replace=True)


def compose(overrides: Sequence[str], root: str = "config") -> Config:
    return copy.deepcopy(_compose(tuple(overrides), root))


@functools.lru_cache(maxsize=32)
def _compose(overrides: tuple[str, ...], root: str) -> Config:
    register()
    with hydra_private.outside_any_application(), explained():
        hydra.initialize_config_dir(str(CONF), version_base="1.3")
        return typed(hydra.compose(root, list(overrides)), overrides)


def typed(composed: DictConfig, overrides: Sequence[str]) -> Config:
    with explained():
        if missing := sorted(OmegaConf.missing_keys(composed)):
            raise BadInput(f"{missing[0]} is not set. Add {missing[0]}=... to the command.")
        # Merging into the schema once more rejects what `+key=value` added outside the open groups.
        plain = OmegaConf.to_container(composed, resolve=True)
        config = cast(Config, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), plain)))
    check(config)
    if _asks_for_usual_optimizer(config, overrides):
        config.optimizer[ASKED] = True
    return config


def _asks_for_usual_optimizer(config: Config, overrides: Sequence[str]) -> bool:
    """A model that brings its own optimizer keeps it unless another is asked for, which the values may not show."""
    target = config.model.get("_target_", "trainer.")
    may_bring_one = not target.startswith("trainer.") or target.endswith("saved")
    is_named = any(re.match(r"\+*optimizer[.=]", override) for override in overrides)
    return may_bring_one and is_named and config.optimizer == compose([]).optimizer


def amend(saved: Record, overrides: Sequence[str]) -> Config:
    """A run's saved config with more overrides, which mean what they do on the command line."""
    store = ConfigStore.instance()
    picked = {override.partition("=")[0] for override in overrides}
    kept = {key: value for key, value in saved.items() if key not in picked or not (CONF / key).is_dir()}
    groups = [{key: "???"} for key in saved.keys() - kept.keys()]
    if "data" in picked and "model" not in picked and saved.get("model", {}).get("_target_") == presets.TARGET:
        groups.append({"optional defaults_for@data": "preset_${data}"})
    register()
    store.store(name="saved_run", node={"defaults": ["schema", "_self_", *groups], **as_literal(kept)})
    return _compose.__wrapped__(tuple(overrides), "saved_run")


@contextmanager
def explained() -> Iterator[None]:
    """Turn what Hydra, OmegaConf and YAML raise into one short message."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise BadInput(_describe(error)) from None


def _describe(error: Exception) -> str:
    text = str(error)
    if ours := re.search(r"BadInput raised while resolving interpolation: (.*)", text):
        return ours[1]
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={option} is not known. {suggest(option, error.options)}"
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__ or error.__context__
    key = getattr(cause, "full_key", None)
    overridden = re.match(r"Could not override '(.+?)'", text)
    if overridden or (key and isinstance(cause, KeyError | AttributeError)):
        key = overridden[1] if overridden else str(key)
        remedy = suggest(key, _known_keys())
        if remedy.startswith("Choose"):
            remedy = "trainer --help lists the keys."
        if key.startswith(("model.", "data.", "optimizer.", "schedule.")):
            remedy += f" To pass a new argument, write +{key}=..."
        return f"{key} is not a key of this config. {EXPERIMENT_REMEDY if key == 'experiment' else remedy}"
    if key == "_dummy_":  # Hydra's name for an entry of the defaults list
        return "A run needs a model and data. Pick them with model=NAME and data=NAME, and do not remove them."
    if key and "Cannot merge" in str(cause):
        return f"{key} has the wrong form. Write a list as [a,b], and a mapping as {{a:1}}; trainer --help shows which."
    if key and "is not a ListConfig" in str(cause):
        return f"{key} must be a list. Write {key}=[a] or {key}=[a,b]."
    if key and "is not Optional" in str(cause):
        return f"{key} cannot be null. Give it a value, or leave it out."
    if key:
        return f"{key}: {str(cause).splitlines()[0]}."
    if isinstance(error, OverrideParseException):
        return f"The override {error.override} cannot be read. Quote a value that has signs in it: key='\"a,b\"'."
    if isinstance(error, yaml.YAMLError):
        return f"A config file is not valid YAML: {' '.join(text.split())}"
    return " ".join(text.split("Config search path")[0].split("\nSee http")[0].split())


def _known_keys() -> list[str]:
    groups = ("model", "data", "optimizer", "schedule")
    files = [file for group in groups for file in (CONF / group).glob("*.yaml")]
    own = {f"{file.parent.name}.{key}" for file in files for key in yaml.safe_load(file.read_text())}
    return sorted({*flatten(asdict(Config())), *own, *groups, "compile", "distribute"})
