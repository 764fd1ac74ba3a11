"""From argv to Hydra overrides, refusing typos and keeping paths as text."""

import dataclasses
import re
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from quantmill.errors import InputError, require_choice, suggest
from quantmill.settings import Settings, choice_names
from quantmill.settings.methods import REGISTRIES
from quantmill.settings.target_file import is_target_file, read_target_file
from quantmill.storage import json_digest

GROUPS = ("target", "calibration", "refine", "search", "train", "verify", "experiment")
PATH_KEYS = ("model.path", "data.path", "data.tokenizer", "eval.path", "export.encodings", "output_dir")
_OWN_TARGET = "own-"
OPTUNA = "hydra/sweeper=optuna"
# Hydra's own keys that a sweep may set: the names that each takes, or else the choice that it belongs to.
_SWEEP_KEYS: dict[str, list[str] | str] = {
    "hydra/launcher": ["basic", "joblib"],
    "hydra/sweeper": ["basic", "optuna"],
    "hydra/sweeper/sampler": ["tpe", "random", "nsgaii"],
    "hydra.launcher.n_jobs": "hydra/launcher=joblib",
    "hydra.sweeper.n_jobs": OPTUNA,
    "hydra.sweeper.n_trials": OPTUNA,
    "hydra.sweeper.sampler.seed": OPTUNA,
}


def to_overrides(words: Sequence[str], multirun: bool) -> list[str]:
    """Return one override a key. Where a key is given twice, the later value stands."""
    overrides = {}
    for word in words:
        key, equals, value = word.lstrip("+").partition("=")
        if not equals:
            raise InputError(f"'{word}' is not of the form key=value. Put quotes round a value that holds a space.")
        if key in _SWEEP_KEYS:
            overrides[key] = _sweep_override(key, value, words, multirun)
            continue
        require_known(key)
        overrides[key] = _to_override(key, value, multirun)
        _require_searchable(parse(overrides[key]), OPTUNA in words)
    return list(overrides.values())


def parse(override: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException as error:
        key, _, value = override.lstrip("+").partition("=")
        raise InputError(
            f"The value of {key}, {value}, cannot be read. Put text that holds , = ( ) [ ] {{ }} * or letters beyond "
            f"ASCII in quotes that the shell passes on, as in \"{key}='text'\" or \"{key}=[{{name: 'text'}}]\"."
        ) from error


def setting_names(schema: Any = Settings, prefix: str = "") -> dict[str, Any]:
    """Return the type of every section and setting, by dotted name."""
    names = {}
    for name, hint in typing.get_type_hints(schema).items():
        if name == "arguments":  # A plugin's, which stand beside its `_target_`.
            continue
        names[prefix + name] = hint
        for option in typing.get_args(hint) if type(None) in typing.get_args(hint) else [hint]:
            if dataclasses.is_dataclass(option):
                names |= setting_names(option, f"{prefix}{name}.")
    return names


def _sweep_override(key: str, value: str, words: Sequence[str], multirun: bool) -> str:
    if not multirun:
        raise InputError(f"{key} is for sweeps. Add -m.")
    if isinstance(allowed := _SWEEP_KEYS[key], list):
        require_choice(key, value, allowed)
    elif not value.isdecimal() or not (int(value) or key.endswith("seed")):
        raise InputError(f"{key} cannot be '{value}'. Give a whole number above 0.")
    needed = allowed if isinstance(allowed, str) else OPTUNA if key.endswith("sampler") else None
    if needed and needed not in words:
        raise InputError(f"{key} needs {needed}. Add it.")
    return f"{key}={value}"


def _require_searchable(override: Override, searching: bool) -> None:
    if searching and override.is_choice_sweep() and any(isinstance(v, list | dict) for v in override.sweep_iterator()):
        raise InputError(f"Optuna cannot choose among lists or maps for {override.key_or_group}. Give it one value.")
    if override.is_interval_sweep() and not searching:
        text = str(override.input_line).lstrip("+")
        raise InputError(f"{text} cannot be counted through. List the values, or search them with {OPTUNA}.")


def require_known(key: str) -> None:
    names = setting_names()
    may_be_argument = key.partition(".")[0] in REGISTRIES  # `build` refuses it if there is no `_target_`.
    if key in names or key in GROUPS or may_be_argument or _lies_in_collection(key, names):
        return
    elsewhere = [name for name in names if name.endswith(f".{key}")]
    section, _, leaf = key.rpartition(".")
    siblings = [name.rpartition(".")[2] for name in names if name.rpartition(".")[0] == section]
    if key.startswith("hydra"):
        hint = f"Of Hydra's own, a sweep takes {', '.join(_SWEEP_KEYS)}, and --objective for the direction."
    elif elsewhere:
        hint = f"Did you mean {' or '.join(elsewhere)}?"
    elif section and siblings:
        hint = suggest(leaf, siblings)
    else:
        hint = suggest(key, [*names, *GROUPS] if section else [*siblings, *GROUPS])
    raise InputError(f"There is no setting {key}. {hint}")


def _lies_in_collection(key: str, names: dict[str, Any]) -> bool:
    """The entries of a list or map have names that the schema does not know."""
    owners = [name for name in names if key.startswith(f"{name}.")]
    return bool(owners) and re.search(r"\b(list|dict|Any)\b", str(names[max(owners, key=len)])) is not None


def _to_override(key: str, value: str, multirun: bool) -> str:
    if key == "target" and value:
        value = ",".join(_target_named(name) for name in _paths(key, value, multirun))
    elif key in PATH_KEYS and value != "null":
        paths = _paths(key, value, multirun)
        value = ",".join(QuotedString(_without_interpolation(path), Quote.single).with_quotes() for path in paths)
    elif setting_names().get(key) in (str, str | None) and _is_plain_text(value, multirun):
        value = QuotedString(value, Quote.single).with_quotes()
    parsed = parse(f"{key}={value}")
    if parsed.is_sweep_override() and not multirun:
        raise InputError(f"{key}={value} gives several values. Add -m to run each, or write a list as [a,b].")
    if parsed.is_interval_sweep() and key in GROUPS:
        raise InputError(f"{key} takes names, and no interval. List them, as in {key}=a,b.")
    if key not in GROUPS:
        # The key is known by now; `++` lets it enter a map, and spares users the choice between no `+` and one.
        return f"++{key}={value}"
    for name in parsed.sweep_string_iterator() if parsed.is_sweep_override() else [value]:
        if key != "target" or not name.startswith(_OWN_TARGET):
            require_choice(key, name.strip("'\""), choice_names(key))
    return f"+{key}={value}" if key == "experiment" else f"{key}={value}"


def _target_named(given: str) -> str:
    """A file of the user's own joins the group, under a name that no packaged target has."""
    if not is_target_file(given):
        return given
    content = read_target_file(given)
    name = f"{_OWN_TARGET}{re.sub(r'[^A-Za-z0-9_-]+', '-', Path(given).stem)}-{json_digest(content)[:6]}"
    ConfigStore.instance().store(name, literal(content), group="target")
    return name


def _is_plain_text(value: str, multirun: bool) -> bool:
    """Text that Hydra would refuse or take for a number, such as a column named `2024` or `größe`."""
    return value != "null" and not value.startswith(("'", '"')) and not re.search(r"[,(]" if multirun else ",.", value)


def _paths(key: str, value: str, multirun: bool) -> list[str]:
    if not value:
        raise InputError(f"{key} is empty. Give a path.")
    if _exists(value):
        return [value]
    if value[0] in "'\"" and value[-1] == value[0]:
        parsed = parse(f"{key}={value}")
        items = list(parsed.sweep_iterator()) if parsed.is_sweep_override() else [parsed.value()]
        paths = [item.text if isinstance(item, QuotedString) else str(item) for item in items]
    else:
        paths = value.split(",") if multirun and key != "output_dir" else [value]
    if key == "output_dir" and len(paths) > 1:
        raise InputError("output_dir cannot be swept. Name one folder: each trial gets a subfolder of it.")
    return paths


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError):
        return False


def _without_interpolation(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def literal(value: Any) -> Any:
    """Return plain data in which Hydra finds nothing to interpolate."""
    if isinstance(value, dict):
        return {name: literal(item) for name, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return _without_interpolation(value) if isinstance(value, str) else value
