"""The user's config: a run's config.yaml, a Hydra config of their own, or keys as on the command line."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from quantmill.errors import InputError, require_choice
from quantmill.flows.config.arguments import GROUPS, require_known, target_named
from quantmill.flows.config.search_path import SearchPath
from quantmill.settings import Target
from quantmill.settings.run import CONFIG_FORMAT
from quantmill.settings.saved_config import is_saved_config, migrated
from quantmill.settings.target_file import is_target_file
from quantmill.settings.unused import dotted_keys
from quantmill.settings.yaml_file import read_yaml
from quantmill.storage import require_readable

# A target with all the keys of format 1 was saved by a run. One with fewer amends the default target.
_SAVED_TARGET_KEYS = {"name", "runtime", "precisions", "weights", "activations", "rules"}
_SAVED_TARGET_KEYS |= {"edge_bits", "edge_share", "table_bits", "integer_kernels"}


@dataclass(frozen=True)
class ConfigFile:
    defaults: list[Any] = field(default_factory=list)  # Hydra's defaults list.
    choices: dict[str, str] = field(default_factory=dict)  # Those written as `group: name` among the settings.
    values: dict[str, Any] = field(default_factory=dict)
    given: list[str] = field(default_factory=list)  # A run's config.yaml holds every setting, and so shows no intent.


def read_config(path: Path) -> dict[str, Any]:
    """Return the file's entries as they are written."""
    if not isinstance(read_yaml(path, f"The config {path}"), dict):
        raise InputError(f"The config {path} holds no settings. Give the config.yaml of an earlier run.")
    with path.open("rb") as file:  # OmegaConf reads 1e-4 as a number, which PyYAML does not.
        return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(file)))


def search_path_of(entries: Mapping[str, Any]) -> Any:
    hydra = entries.get("hydra")
    found = entries.get("hydra.searchpath", hydra.get("searchpath", []) if isinstance(hydra, dict) else [])
    return OmegaConf.to_container(OmegaConf.create(found), resolve=True) if isinstance(found, list) else found


def parse_config(entries: Mapping[str, Any], path: SearchPath) -> ConfigFile:
    """Expand `group: name` and `section.key: value`. Settings amend a choice, wherever in the file they stand."""
    if isinstance(version := entries.get("format_version"), int):
        require_readable("The config", version, CONFIG_FORMAT)
    if not isinstance(defaults := entries.get("defaults", []), list):
        raise InputError("defaults must be a list in a config, with entries such as `- train: lsq`.")
    choices: dict[str, str] = {}
    values: dict[str, Any] = {}
    for written, value in entries.items():
        if (key := str(written).lstrip("+")) == "experiment" or (isinstance(value, str) and path.choices(key)):
            choices[key] = _choice(key, str(value), path)
        elif key != "defaults":
            if key.partition(".")[0] != "hydra":
                require_known(key)
            for name in reversed(key.split(".")):
                value = {name: value}
            values = _merged(values, value, refuse_repeats=True)
    if isinstance(hydra := values.get("hydra"), dict):
        values["hydra"] = {name: value for name, value in hydra.items() if name != "searchpath"}
    given = [] if is_saved_config(entries) else [*(key for key in choices if key in GROUPS), *dotted_keys(values)]
    return ConfigFile(defaults, choices, _with_whole_target(migrated(values)), given)


def _choice(group: str, name: str, path: SearchPath) -> str:
    if group == "target" and is_target_file(name):
        return target_named(name)
    require_choice(group, name, path.choices(group))
    return name


def _with_whole_target(config: dict[str, Any]) -> dict[str, Any]:
    """Keys that a saved target lacks, as they are newer, take the schema's default and not the default target's."""
    target = config.get("target")
    is_saved = isinstance(target, dict) and target.keys() >= _SAVED_TARGET_KEYS
    return _merged({"target": dataclasses.asdict(Target())}, config) if is_saved else config


def _merged(
    base: dict[str, Any], top: dict[str, Any], refuse_repeats: bool = False, prefix: str = ""
) -> dict[str, Any]:
    merged = dict(base)
    for key, value in top.items():
        if isinstance(base.get(key), dict) and isinstance(value, dict):
            value = _merged(base[key], value, refuse_repeats, f"{prefix}{key}.")
        elif refuse_repeats and key in base:
            raise InputError(f"The config sets {prefix}{key} twice. Keep one of the two.")
        merged[key] = value
    return merged
