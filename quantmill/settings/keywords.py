"""Settings from the keyword arguments of the Python API."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from quantmill.errors import InputError
from quantmill.plugins import name_of
from quantmill.settings.builder import build, choice
from quantmill.settings.run import Settings
from quantmill.settings.target_file import is_target_file, read_target_file, require_known_ops
from quantmill.settings.unused import dotted_keys, warn_of_unused

_DEFAULT_CHOICES = {
    "target": "onnxruntime",
    "calibration": "auto",
    "refine": "auto",
    "search": "none",
    "train": "none",
    "verify": "auto",
}
_PLUGIN_SECTIONS = ("calibration", "refine", "train.weights", "train.activations", "train.loss", "data.loader")


def settings_from_keywords(keywords: Mapping[str, Any], base: Settings | None = None) -> Settings:
    """`train="lsq"` is a choice, and `train__steps=100` a dotted key. They amend `base`, or else the defaults."""
    values: dict[str, Any] = {} if base is None else dataclasses.asdict(base)
    stated = {(key := name.replace("__", ".")): _with_names(key, value) for name, value in keywords.items()}
    given = (_DEFAULT_CHOICES if base is None else {}) | stated
    # Whole sections go first, so that single keys can amend them.
    for keyword, value in sorted(given.items(), key=lambda item: item[0].count(".")):
        *sections, key = keyword.split(".")
        holder = values
        for section in sections:
            if not isinstance(holder.setdefault(section, {}), Mapping):
                raise InputError(f"There is no setting {keyword}: {section} is not a section.")
            holder[section] = dict(holder[section])  # A copy, as the map may be the caller's.
            holder = holder[section]
        if keyword == "target" and is_target_file(value):
            value = read_target_file(value)
        holder[key] = choice(key, value) if keyword in _DEFAULT_CHOICES and isinstance(value, str) else value
    settings = build(Settings, values)
    require_known_ops(settings.target)
    export = dataclasses.replace(settings.export, encodings=_expanded(settings.export.encodings))
    settings = dataclasses.replace(settings, output_dir=str(_expanded(settings.output_dir)), export=export)
    warn_of_unused(dotted_keys(stated), [settings])
    return settings


def _with_names(key: str, value: Any) -> Any:
    """Replace each function, class or other callable that is given as a plugin by its name, which YAML can hold."""
    if callable(value) and key in _PLUGIN_SECTIONS:
        return {"_target_": name_of(value)}
    if callable(value) and (key == "eval.score" or key.endswith("._target_")):
        return name_of(value)
    if isinstance(value, Mapping):
        return {name: _with_names(f"{key}.{name}", item) for name, item in value.items()}
    return value


def _expanded(path: str | None) -> str | None:
    return path and os.path.expanduser(path)  # noqa: PTH111 (pathlib raises on an unknown user)
