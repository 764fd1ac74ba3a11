"""`--config FILE`: a run's config.yaml, or a file of the user's own with keys as on the command line."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from quantmill.errors import InputError
from quantmill.flows.config.arguments import GROUPS, literal, require_known
from quantmill.settings import Target, choice
from quantmill.settings.run import CONFIG_FORMAT
from quantmill.settings.target_file import is_target_file, read_target_file
from quantmill.settings.yaml_file import read_yaml
from quantmill.storage import require_readable

# A target with all the keys of format 1 was saved by a run. One with fewer amends the default target.
_SAVED_TARGET_KEYS = {"name", "runtime", "precisions", "weights", "activations", "rules"}
_SAVED_TARGET_KEYS |= {"edge_bits", "edge_share", "table_bits", "integer_kernels"}


def read_config(path: Path) -> dict[str, Any]:
    """Return the file's entries as they are written."""
    if not isinstance(read_yaml(path, f"--config {path}"), dict):
        raise InputError(f"--config {path} holds no settings. Give the config.yaml of an earlier run.")
    with path.open("rb") as file:  # OmegaConf reads 1e-4 as a number, which PyYAML does not.
        entries = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(file)))
    if isinstance(version := entries.get("format_version"), int):
        require_readable(str(path), version, CONFIG_FORMAT)
    return entries


def as_sections(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Expand `group: name` and `section.key: value`. Settings amend a choice, wherever in the file they stand."""
    choices: dict[str, str] = {}
    settings: dict[str, Any] = {}
    for written, value in entries.items():
        require_known(key := str(written).lstrip("+"))
        if key == "experiment" or (key in GROUPS and isinstance(value, str)):
            choices[key] = str(value)
            continue
        for name in reversed(key.split(".")):
            value = {name: value}
        settings = _merged(settings, value, refuse_repeats=True)
    experiment = choice("experiment", choices.pop("experiment")) if "experiment" in choices else {}
    implied = {
        key.removeprefix("override /"): name for item in experiment.pop("defaults", []) for key, name in item.items()
    }
    chosen = {group: _chosen(group, name) for group, name in (implied | choices).items()}
    return _merged(_merged(chosen, experiment), settings)


def with_whole_target(config: dict[str, Any]) -> dict[str, Any]:
    """Keys that a saved target lacks, as they are newer, take the schema's default and not the default target's."""
    target = config.get("target")
    is_saved = isinstance(target, dict) and target.keys() >= _SAVED_TARGET_KEYS
    return _merged({"target": dataclasses.asdict(Target())}, config) if is_saved else config


def _chosen(group: str, name: str) -> dict[str, Any]:
    if group != "target":
        return choice(group, name)
    target = literal(read_target_file(name)) if is_target_file(name) else choice(group, name)
    return _merged(dataclasses.asdict(Target()), target)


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
