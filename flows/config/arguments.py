"""From argv to Hydra overrides, refusing typos and keeping paths as text."""

import dataclasses
import itertools
import re
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException

from quantmill.errors import InputError, require_choice, suggest
from quantmill.flows.config.search_path import SearchPath
from quantmill.settings import Settings
from quantmill.settings.methods import REGISTRIES
from quantmill.settings.target_file import is_target_file, read_target_file
from quantmill.storage import json_digest

GROUPS = ("target", "calibration", "refine", "search", "train", "verify", "experiment")
PATH_KEYS = ("model.path", "data.path", "data.tokenizer", "eval.path", "export.encodings", "output_dir")
_OWN_TARGET = "own-"


def to_overrides(words: Sequence[str], multirun: bool, path: SearchPath | None = None) -> list[str]:
    """Return one override a key. Where a key is given twice, the later value stands."""
    overrides, path = {}, path or SearchPath()
    for word in words:
        key, equals, value = word.lstrip("+").partition("=")
        if not equals:
            raise InputError(f"'{word}' is not of the form key=value. Put quotes round a value that holds a space.")
        if is_choice(word, path):
            overrides[f"{key}/"] = _to_choice(word, multirun, path.choices(key))
        else:
            require_known(key, path.own_groups())
            overrides[key] = _to_override(key, value, multirun)
    return list(overrides.values())


def key_of(word: str) -> str:
    return word.lstrip("+").partition("=")[0]


def is_choice(word: str, path: SearchPath) -> bool:
    """A section may have a group of the user's own, and `data={...}` still sets its values."""
    return key_of(word) in GROUPS or ("={" not in word and bool(path.choices(key_of(word))))


def chosen_names(override: Override) -> list[str]:
    value = override.value()
    names = override.sweep_iterator() if override.is_sweep_override() else value if isinstance(value, list) else [value]
    return [name.text if isinstance(name, QuotedString) else "null" if name is None else str(name) for name in names]


def some_values(override: str, limit: int | None = None) -> list[str]:
    """Return an override for each value of a sweep, and for the two ends of an interval."""
    key, parsed = override.partition("=")[0], parse(override)
    if parsed.is_interval_sweep():
        interval: Any = parsed.value()
        values = [interval.start, interval.end]
    elif parsed.is_sweep_override():
        values = list(itertools.islice(parsed.sweep_string_iterator(), limit))
    else:
        return [override]
    if not values:
        raise InputError(f"{override.lstrip('+')} gives no value. List some, or widen the range.")
    return [f"{key}={value}" for value in values]


def first_values(overrides: Sequence[str]) -> list[str]:
    return [some_values(override, 1)[0] for override in overrides]


def as_text(text: str) -> str:
    """Return the value of an override that Hydra takes letter for letter."""
    return QuotedString(_without_interpolation(text), Quote.single).with_quotes()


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


def require_known(key: str, own_groups: Sequence[str] = ()) -> None:
    names = setting_names()
    may_be_argument = key.partition(".")[0] in REGISTRIES  # `build` refuses it if there is no `_target_`.
    if key in names or key in GROUPS or may_be_argument or _lies_in_collection(key, names):
        return
    elsewhere = [name for name in names if name.endswith(f".{key}")]
    section, _, leaf = key.rpartition(".")
    siblings = [name.rpartition(".")[2] for name in names if name.rpartition(".")[0] == section]
    if elsewhere:
        hint = f"Did you mean {' or '.join(elsewhere)}?"
    elif section and siblings:
        hint = suggest(leaf, siblings)
    else:
        hint = suggest(key, [*names, *GROUPS] if section else [*siblings, *GROUPS, *own_groups])
    raise InputError(f"There is no setting {key}. {hint}")


def _lies_in_collection(key: str, names: dict[str, Any]) -> bool:
    """The entries of a list or map have names that the schema does not know."""
    owners = [name for name in names if key.startswith(f"{name}.")]
    return bool(owners) and re.search(r"\b(list|dict|Any)\b", str(names[max(owners, key=len)])) is not None


def _to_override(key: str, value: str, multirun: bool) -> str:
    if key in PATH_KEYS and value != "null":
        value = ",".join(map(as_text, _paths(key, value, multirun)))
    elif setting_names().get(key) in (str, str | None) and _is_plain_text(value, multirun):
        value = QuotedString(value, Quote.single).with_quotes()
    _parsed(key, value, multirun)
    # The key is known by now; `++` lets it enter a map, and spares users the choice between no `+` and one.
    return f"++{key}={value}"


def _to_choice(word: str, multirun: bool, known: Sequence[str]) -> str:
    written, _, value = word.partition("=")
    if (key := key_of(word)) == "target" and value and not value.startswith(("glob(", "choice(")):
        value = ",".join(target_named(name) for name in _paths(key, value, multirun))
    if (parsed := _parsed(key, value, multirun)).is_interval_sweep():
        raise InputError(f"{key} takes names, and no interval. List them, as in {key}=a,b.")
    if isinstance(glob := parsed.value(), Glob):
        value = ",".join(glob.filter(list(known))) or f"'{value}'"
        parsed = parse(f"{key}={value}")
    for name in chosen_names(parsed):
        if not (key == "target" and name.startswith(_OWN_TARGET)):
            require_choice(key, name, known)
    # Whether a group of the user's own needs a `+` depends on their defaults lists, so that is as they write it.
    return f"{'+experiment' if key == 'experiment' else key if key in GROUPS else written}={value}"


def _parsed(key: str, value: str, multirun: bool) -> Override:
    if (parsed := parse(f"{key}={value}")).is_sweep_override() and not multirun:
        raise InputError(f"{key}={value} gives several values. Add -m to run each, or write a list as [a,b].")
    return parsed


def target_named(given: str) -> str:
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
