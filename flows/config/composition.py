"""Hydra's composition of the groups, the user's config and the overrides into checked settings."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from quantmill.errors import InputError
from quantmill.flows.config import hydra_arguments
from quantmill.flows.config.arguments import first_values, is_choice, key_of, literal, parse, to_overrides
from quantmill.flows.config.errors import as_input_error
from quantmill.flows.config.primary import PRIMARY, store_primary
from quantmill.flows.config.search_path import SearchPath
from quantmill.flows.config.session import Sources, current_session, hydra_session
from quantmill.settings import Settings, build, changed
from quantmill.settings.saved_config import is_saved_config, migrated
from quantmill.settings.unused import dotted_keys, warn_of_unused

_DEFAULT_DIRS = ("${output_dir}", "${hydra.run.dir}")


@dataclass(frozen=True)
class Job:
    """A checked command line. It can be composed for as long as `composing` lasts."""

    overrides: list[str]
    multirun: bool

    @cached_property
    def hydra(self) -> DictConfig:
        """Hydra's own config."""
        return compose_config(first_values(self.overrides)).hydra

    def settings(self) -> Settings:
        """Return those of a single run, and warn of any that were given in vain."""
        settings = compose_settings(self.overrides)
        warn_of_unused(self.given(), [settings])
        return settings

    def given(self) -> list[str]:
        """Return the keys that the user set."""
        typed = {o.key_or_group: None if o.is_sweep_override() else o.value() for o in map(parse, self.overrides)}
        return [*current_session().file.given, *dotted_keys(typed)]


@contextmanager
def composing(words: Sequence[str], sources: Sources, multirun: bool | None = False) -> Iterator[Job]:
    """Check `words`, which are as on the command line. If `multirun` is None, `hydra.mode` decides."""
    with hydra_session(words, sources.config, sources.folders, sources.name) as session:
        file, path = session.file, session.path
        if path.folders or file.defaults or "hydra" in file.values or any(map(hydra_arguments.is_for_hydra, words)):
            yield _with_hydras_config(words, path, multirun)
        else:
            yield Job(to_overrides(words, bool(multirun), path), bool(multirun))


def _with_hydras_config(words: Sequence[str], path: SearchPath, multirun: bool | None) -> Job:
    """Compose the choices first: they decide which keys Hydra has, and may themselves ask for a sweep."""
    for_hydra = list(filter(hydra_arguments.is_for_hydra, words))
    typed = [word for word in words if word not in for_hydra]
    choices = first_values(to_overrides([word for word in typed if is_choice(word, path)], True, path))
    own = hydra_arguments.group_overrides(for_hydra)
    hydra = compose_config([*choices, *own]).hydra
    if values := hydra_arguments.value_overrides(for_hydra, hydra):
        hydra = compose_config([*choices, *own, *values]).hydra
    multirun = hydra.mode == RunMode.MULTIRUN if multirun is None else multirun
    for word in filter(hydra_arguments.is_for_sweeps, () if multirun else for_hydra):
        raise InputError(f"{key_of(word)} is for sweeps. Add -m.")
    with as_input_error():
        hydra_arguments.require_own_log(hydra)
        params = hydra_arguments.sweeper_arguments(hydra) if multirun else []
    overrides = to_overrides([*params, *typed], multirun, path)
    return Job([*overrides, *own, *values, *hydra_arguments.output_dir_overrides(words, hydra)], multirun)


def settings_from(config: Mapping[str, Any], words: Sequence[str]) -> Settings:
    """Return the settings that a flow's parameters state. `config` may be partial, and its text is literal."""
    if is_saved_config(config) and not words:
        return build(Settings, migrated(config))
    with composing(words, Sources(literal(dict(config)))) as job:
        return job.settings()


def compose_settings(overrides: Sequence[str]) -> Settings:
    return to_settings(compose_config(overrides))


def compose_config(overrides: Sequence[str]) -> DictConfig:
    """Return the config with its `hydra` node."""
    session = current_session()
    with as_input_error():
        store_primary(session.file, session.path, overrides)
        return compose(PRIMARY, list(overrides), return_hydra_config=True)


def to_settings(config: DictConfig, folder_key: str = "hydra.run.dir") -> Settings:
    """The results go to the folder that Hydra has under `folder_key`, which by default is output_dir."""
    with resolving(config, folder_key):
        own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        values: Any = OmegaConf.to_container(own, resolve=True)
        values["output_dir"] = hydras_folder(config, folder_key) or values["output_dir"]
    if "experiment" in values:
        raise InputError("An experiment file must start with the line `# @package _global_`. Add it.")
    if isinstance(target := values.get("target"), dict) and not target.get("name"):
        target["name"] = config.hydra.runtime.choices.target  # As for a target that is given by its path.
    settings = _with_absolute_paths(build(Settings, values))
    _require_unicode(settings)
    return settings


def hydras_folder(config: DictConfig, key: str = "hydra.run.dir") -> str | None:
    """Return None unless the user has set it."""
    is_set = any(hydra_arguments.unresolved(config.hydra, name) not in _DEFAULT_DIRS for name in (key, "hydra.run.dir"))
    return OmegaConf.select(config, key) if is_set else None


@contextmanager
def resolving(config: DictConfig, folder_key: str = "hydra.run.dir") -> Iterator[None]:
    """Let `${hydra:...}` and `${now:...}` resolve before the job has started, and alike for all trials."""
    session, job, outer = current_session(), config.hydra.job, HydraConfig.instance().cfg
    started = session.started
    OmegaConf.register_new_resolver("now", lambda pattern: started.strftime(pattern), replace=True)
    plain: Any = OmegaConf.to_container(job)
    job.config_name = session.name
    job.override_dirname = re.sub(r"(^|(?<=\W))\+\+", "", plain["override_dirname"])
    config.hydra.runtime.output_dir = f"${{{folder_key}}}"
    HydraConfig.instance().cfg = config  # type: ignore[assignment]
    try:
        with as_input_error():
            yield
    finally:
        HydraConfig.instance().cfg, job.config_name = outer, PRIMARY


def _with_absolute_paths(settings: Settings) -> Settings:
    """A saved config must mean the same in any folder."""
    paths = {f"{name}__path": getattr(settings, name).path for name in ("model", "data", "eval")}
    paths = {key: path for key, path in paths.items() if ":/" not in (path or "")}
    tokenizer = settings.data.tokenizer
    if tokenizer and Path(_absolute(tokenizer)).exists():  # Otherwise it names a Hugging Face repository.
        paths["data__tokenizer"] = tokenizer
    paths |= {"data__labels": settings.data.labels, "eval__labels": settings.eval.labels}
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
