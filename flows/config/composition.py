"""Hydra's composition of the groups, a saved file and the overrides into checked settings."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from quantmill import conf
from quantmill.credentials import require_public_variable
from quantmill.errors import InputError
from quantmill.flows.config.arguments import GROUPS, literal, parse, to_overrides
from quantmill.flows.config.config_file import as_sections, read_config, with_whole_target
from quantmill.settings import Settings, build, changed, choice
from quantmill.settings.methods import REGISTRIES, with_arguments_inline
from quantmill.settings.saved_config import is_saved_config
from quantmill.settings.unused import dotted_keys, warn_of_unused

CONFIG_NAME = "config"


@contextmanager
def hydra_session(overrides: Sequence[str], saved: Path | dict[str, Any] | None) -> Iterator[None]:
    """Make Hydra ready to compose, with `saved`, a file or its content, above the defaults and below `overrides`."""
    OmegaConf.register_new_resolver("packaged", lambda name: str(Path(conf.__file__).parent / name), replace=True)
    OmegaConf.register_new_resolver("oc.env", _public_variable, replace=True)
    ConfigStore.instance().store("schema", defaults())
    for group, registry in REGISTRIES.items():
        for name in registry.names():
            ConfigStore.instance().store(name, choice(group, name), group=group)
    content = _read_file(saved) if isinstance(saved, Path) else saved or {}
    ConfigStore.instance().store("saved", _without_chosen(with_whole_target(content), overrides))
    with initialize_config_module(conf.__name__, version_base="1.3", job_name="quantmill"):
        yield


def compose_settings(overrides: Sequence[str]) -> Settings:
    with _as_input_error("The settings cannot be put together"):
        return to_settings(compose(CONFIG_NAME, list(overrides)))


def settings_from(config: dict[str, Any], words: Sequence[str]) -> Settings:
    """Return the settings that a flow's parameters state. `config` is resolved already."""
    if not words:
        return build(Settings, config)
    overrides = to_overrides(words, multirun=False)
    with hydra_session(overrides, literal(config)):
        settings = compose_settings(overrides)
    warn_of_unused(given_keys(overrides, None), [settings])
    return settings


def given_keys(overrides: Sequence[str], file: Path | None) -> list[str]:
    """Return the keys that the user set. A run's config.yaml holds every setting, and so shows no intent."""
    given = {}
    for parsed in map(parse, overrides):
        given[parsed.key_or_group] = None if parsed.is_sweep_override() else parsed.value()
    config = {} if file is None or is_saved_config(read_config(file)) else _read_file(file)
    return [*dotted_keys(config), *dotted_keys(given)]


def _public_variable(name: str, *default: Any) -> Any:
    require_public_variable(name)
    return oc.env(name, *default)


def to_settings(config: DictConfig) -> Settings:
    with _as_input_error("The settings cannot be put together"):
        settings = _with_absolute_paths(build(Settings, OmegaConf.to_container(config, resolve=True)))
    _require_unicode(settings)
    return settings


def defaults() -> dict[str, Any]:
    """Return the schema's defaults as a plain map, so that `build` and not OmegaConf words the errors."""
    return {
        field.name: _plain(field.default if field.default_factory is dataclasses.MISSING else field.default_factory())
        for field in dataclasses.fields(Settings)
    }


def _plain(value: Any) -> Any:
    is_section = dataclasses.is_dataclass(value)
    return dataclasses.asdict(cast(Any, value), dict_factory=with_arguments_inline) if is_section else value


def _read_file(path: Path) -> dict[str, Any]:
    with _as_input_error(f"--config {path} cannot be read"):
        config = as_sections(read_config(path))
    known = defaults()
    for name, value in config.items():
        if isinstance(value, dict) != isinstance(known[name], dict):
            build(Settings, {name: value})  # Raises, in plainer words than Hydra's merge would.
    return config


def _without_chosen(saved: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Drop what a `group=name` on the command line replaces: `train=pact` keeps the file's `train.steps`."""
    chosen = {group for override in overrides for group in _groups_chosen_by(override)}
    kept = {name: value for name, value in saved.items() if not (name == "target" and name in chosen)}
    for group in chosen & set(kept):
        if isinstance(kept[group], dict):
            # A plugin goes with its arguments.
            names = defaults()[group].keys() - {"_target_"} if kept[group].get("_target_") else kept[group]
            kept[group] = {name: value for name, value in kept[group].items() if name in names and name != "method"}
    return kept


def _groups_chosen_by(override: str) -> set[str]:
    """An experiment makes choices too, each an `override /GROUP` in its defaults list."""
    parsed = parse(override)
    if parsed.key_or_group != "experiment":
        return {parsed.key_or_group} & set(GROUPS)
    names = parsed.sweep_string_iterator() if parsed.is_sweep_override() else [parsed.get_value_element_as_str()]
    entries = [entry for name in names for entry in choice("experiment", name.strip("'\"")).get("defaults", [])]
    return {key.removeprefix("override /") for entry in entries for key in entry}


def _with_absolute_paths(settings: Settings) -> Settings:
    """A saved config must mean the same in any folder."""
    paths = {f"{name}__path": getattr(settings, name).path for name in ("model", "data", "eval")}
    paths = {key: path for key, path in paths.items() if ":/" not in (path or "")}
    tokenizer = settings.data.tokenizer
    if tokenizer and Path(_absolute(tokenizer)).exists():  # Otherwise it names a Hugging Face repository.
        paths["data__tokenizer"] = tokenizer
    paths |= {"export__encodings": settings.export.encodings, "output_dir": settings.output_dir}
    return changed(settings, **{key: _absolute(path) for key, path in paths.items() if path})


def _require_unicode(settings: Settings) -> None:
    """Bytes that are not text in the locale's encoding can be neither saved in config.yaml nor sent to Prefect."""
    found = re.search(r'[^"]*[\ud800-\udfff][^"]*', json.dumps(dataclasses.asdict(settings), ensure_ascii=False))
    if found:
        raise InputError(f"{found[0]!a} is not text in this locale. Rename it, or use a UTF-8 locale: LC_ALL=C.UTF-8.")


def _absolute(path: str) -> str:
    try:
        return str(Path(path).expanduser().absolute())
    except RuntimeError:  # `~name` is no user's home, so it is a plain name.
        return str(Path(path).absolute())


@contextmanager
def _as_input_error(what: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, UnicodeError) as error:
        causes = [str(part).strip().splitlines()[0] for part in (error, error.__cause__) if part and str(part).strip()]
        mark = getattr(error, "problem_mark", None)
        place = f", at line {mark.line + 1}" if mark else ""
        raise InputError(f"{what}: {': '.join(causes).rstrip('.')}{place}. See quantmill --help.") from error
