"""From plain maps and group files to checked settings."""

import dataclasses
import os
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml

from quantmill.errors import InputError, require_choice, suggest
from quantmill.settings.methods import REGISTRIES, MethodSettings

Schema = TypeVar("Schema")

_PACKAGE = Path(__file__).parents[1]
# A checkout without links keeps the groups beside the package only.
_GROUPS = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def choice_names(group: str) -> list[str]:
    registered = REGISTRIES[group].names() if group in REGISTRIES else []
    return sorted([*registered, *(file.stem for file in (_GROUPS / group).glob("*.yaml"))])


def choice(group: str, name: str) -> dict[str, Any]:
    """Return what `group=name` means on the command line."""
    require_choice(group, name, choice_names(group))
    file = _GROUPS / group / f"{name}.yaml"
    return dict(yaml.safe_load(file.read_text(encoding="utf-8"))) if file.is_file() else {"method": name}


def build(schema: type[Schema], values: Any, key: str = "") -> Schema:
    """Return `values` as the dataclass `schema`, refusing unknown keys and values of the wrong type."""
    hints = typing.get_type_hints(schema)
    prefix = f"{key}." if key else ""
    if not isinstance(values, Mapping):
        raise InputError(f"{key} is a section, and cannot be {values!r}. Set one of its keys: {', '.join(hints)}.")
    if issubclass(schema, MethodSettings):
        values = _with_arguments_apart(values, hints, prefix)
    for name in values:
        if name not in hints:
            raise InputError(f"There is no setting {prefix}{name}. {suggest(str(name), hints)}")
    return schema(**{name: _convert(hints[name], value, prefix + name) for name, value in values.items()})


def changed(settings: Schema, **values: Any) -> Schema:
    """Return a copy with other values. `train__steps=1` reaches into a section."""
    own: dict[str, Any] = {}
    for keyword, value in values.items():
        name, _, inner = keyword.partition("__")
        own[name] = changed(own.get(name, getattr(settings, name)), **{inner: value}) if inner else value
    return dataclasses.replace(typing.cast(Any, settings), **own)


def _with_arguments_apart(values: Mapping[str, Any], hints: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Beside a `_target_`, each key that is no setting is an argument for it."""
    given = _convert(hints["arguments"], values.get("arguments", {}), f"{prefix}arguments") | dict(values)
    arguments = {name: given.pop(name) for name in list(given) if name not in hints and given.get("_target_")}
    return given | {"arguments": arguments}


def _convert(hint: Any, value: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return _plain(value, key)
    value = _unwrapped(value)
    if origin is types.UnionType:
        return None if value is None else _convert(arguments[0], value, key)
    if dataclasses.is_dataclass(hint):
        return build(typing.cast(type, hint), value, key)
    if origin is list:
        if not isinstance(value, list | tuple):
            raise InputError(f"{key} cannot be {value!r}. Give a list, in square brackets.")
        return [_convert(arguments[0], item, f"{key}[{index}]") for index, item in enumerate(value)]
    if origin is dict:
        if not isinstance(value, Mapping):
            raise InputError(f"{key} cannot be {value!r}. Give a map, as in {{name: value}}.")
        return {str(name): _convert(arguments[1], item, f"{key}.{name}") for name, item in value.items()}
    return _convert_scalar(hint, value, key)


def _plain(value: Any, key: str) -> Any:
    """Return `value` in the types that config.yaml can hold."""
    value = _unwrapped(value)
    if isinstance(value, Mapping):
        return {_plain(name, key): _plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, key) for item in value]
    if value is not None and type(value) not in (*_KIND_NAMES, bytes):
        raise InputError(f"{key} cannot be {value!r}, since settings are saved. Give numbers, text, lists or maps.")
    return value


def _unwrapped(value: Any) -> Any:
    """A path stands for its text, and a numpy or torch value for its numbers."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def _convert_scalar(kind: type, value: Any, key: str) -> Any:
    accepted = (int, float) if kind is float else kind
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise InputError(f"{key} cannot be {value!r}. Give {_KIND_NAMES[kind]}.")
    return kind(value)
