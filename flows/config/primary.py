"""Hydra's primary config: the packaged one, joined with the user's and ordered for one command line."""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import yaml
from hydra.core.config_store import ConfigStore

from quantmill.flows.config.arguments import GROUPS, chosen_names, literal, parse
from quantmill.flows.config.config_file import ConfigFile
from quantmill.flows.config.search_path import PACKAGED, SearchPath
from quantmill.settings import Settings, choice
from quantmill.settings.methods import REGISTRIES, with_arguments_inline

# Names that no file of the user's is likely to have.
PRIMARY, _SCHEMA, _FILE = "quantmill_primary", "quantmill_schema", "quantmill_file"
DEFAULT_NAME = "config"


def store_schema() -> None:
    ConfigStore.instance().store(_SCHEMA, defaults())
    for group, registry in REGISTRIES.items():
        for name in registry.names():
            ConfigStore.instance().store(name, choice(group, name), group=group)


def store_primary(file: ConfigFile, path: SearchPath, overrides: Sequence[str]) -> None:
    """From weak to strong: the schema, the packaged choices, the file, and the choices that `overrides` make."""
    packaged = yaml.safe_load((PACKAGED / f"{DEFAULT_NAME}.yaml").read_text(encoding="utf-8"))
    chosen, own = _chosen_groups(overrides, path), _own_entries(file, path)
    replaced = chosen & set(GROUPS)
    own = [entry for entry in own if _key(entry) not in replaced]
    base = [entry for entry in packaged["defaults"] if _key(entry) not in map(_key, own)]
    entries = [
        *(entry for entry in base if _key(entry) not in replaced),
        *own,
        *(entry for entry in base if _key(entry) in replaced),
        # The file's choices beat those of its experiment.
        *({f"override {group}": name} for group, name in file.choices.items() if group not in {*chosen, "experiment"}),
    ]
    entries.sort(key=lambda entry: _key(entry).startswith("override "))  # Hydra wants these last.
    hydra = packaged["hydra"] | {"searchpath": literal(path.urls())}
    ConfigStore.instance().store(PRIMARY, {"defaults": [_SCHEMA, "_self_", *entries], "hydra": hydra})
    ConfigStore.instance().store(_FILE, _without_chosen(file.values, chosen))


def defaults() -> dict[str, Any]:
    """Return the schema's defaults as a plain map, so that `build` and not OmegaConf words the errors."""
    return {
        field.name: _plain(field.default if field.default_factory is dataclasses.MISSING else field.default_factory())
        for field in dataclasses.fields(Settings)
    }


def _plain(value: Any) -> Any:
    is_section = dataclasses.is_dataclass(value)
    return dataclasses.asdict(cast(Any, value), dict_factory=with_arguments_inline) if is_section else value


def _key(entry: Any) -> str:
    return str(next(iter(entry), "")) if isinstance(entry, dict) else ""


def _own_entries(file: ConfigFile, path: SearchPath) -> list[Any]:
    """The packaged config is always extended, so the file need not name it, nor write `override` for its groups."""
    extends_own = path.own_file(DEFAULT_NAME) is not None
    entries: list[Any] = [{group: name} for group, name in file.choices.items() if group != "experiment"]
    for entry in file.defaults:
        group = _key(entry).removeprefix("override ").lstrip("/")
        if group in GROUPS:
            entries += [{group: entry[_key(entry)]}] if group not in file.choices else []
        elif entry != "_self_" and (entry != DEFAULT_NAME or extends_own):
            entries.append(entry)
        elif entry == "_self_":
            entries.append(_FILE)
    if "experiment" in file.choices:
        entries.insert(
            entries.index(_FILE) if _FILE in entries else len(entries), f"experiment/{file.choices['experiment']}"
        )
    return entries if _FILE in entries else [*entries, _FILE]


def _chosen_groups(overrides: Sequence[str], path: SearchPath) -> set[str]:
    """An experiment makes choices too."""
    groups = set()
    for parsed in map(parse, overrides):
        groups.add(parsed.key_or_group)
        for name in chosen_names(parsed) if parsed.key_or_group == "experiment" else ():
            groups |= path.groups_chosen_by(f"experiment/{name}")
    return groups


def _without_chosen(values: dict[str, Any], chosen: set[str]) -> dict[str, Any]:
    """Drop what a `group=name` on the command line replaces: `train=pact` keeps the file's `train.steps`."""
    kept = {name: value for name, value in values.items() if not (name == "target" and name in chosen)}
    for group in chosen & set(kept) & set(GROUPS):
        if isinstance(kept[group], dict):
            # A plugin goes with its arguments.
            names = defaults()[group].keys() - {"_target_"} if kept[group].get("_target_") else kept[group]
            kept[group] = {name: value for name, value in kept[group].items() if name in names and name != "method"}
    return kept
