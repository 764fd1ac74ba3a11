"""Hydra's global state for one command line: its search path, resolvers and the user's config."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra import initialize, version
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf
from omegaconf.resolvers import oc

from quantmill.credentials import require_public_variable
from quantmill.errors import InputError, suggest
from quantmill.flows.config.arguments import key_of, parse
from quantmill.flows.config.config_file import ConfigFile, parse_config, read_config, search_path_of
from quantmill.flows.config.errors import as_input_error
from quantmill.flows.config.hydra_arguments import SEARCH_PATH
from quantmill.flows.config.hydra_schemas import store_hydra_schemas
from quantmill.flows.config.primary import DEFAULT_NAME, defaults, store_schema
from quantmill.flows.config.search_path import PACKAGED, SearchPath
from quantmill.settings import Settings, build


@dataclass(frozen=True)
class Sources:
    config: Path | dict[str, Any] | None = None  # --config, or such a file's content.
    folders: Sequence[str] = ()  # --config-dir
    name: str | None = None  # --config-name


@dataclass(frozen=True)
class Session:
    path: SearchPath
    file: ConfigFile
    name: str
    started: datetime = field(default_factory=datetime.now)


_sessions: list[Session] = []
_lock = threading.RLock()  # Flows may be called from several threads.


def current_session() -> Session:
    return _sessions[-1]


@contextmanager
def hydra_session(
    overrides: Sequence[str], config: Path | dict[str, Any] | None, folders: Sequence[str] = (), name: str | None = None
) -> Iterator[Session]:
    """Make Hydra ready to compose. A caller that is itself a Hydra app finds its own Hydra again afterwards."""
    with _lock, _own_hydra():
        store_schema()
        store_hydra_schemas()
        _sessions.append(_open(overrides, Sources(config, folders, name)))
        try:
            yield current_session()
        finally:
            _sessions.pop()


@contextmanager
def _own_hydra() -> Iterator[None]:
    outer, base = GlobalHydra.instance().hydra, version.VersionBase.instance().getbase()
    GlobalHydra.instance().clear()
    OmegaConf.register_new_resolver("packaged", lambda name: str(PACKAGED / name), replace=True)
    OmegaConf.register_new_resolver("oc.env", _public_variable, replace=True)
    try:
        initialize(None, job_name="quantmill", version_base="1.3")
        yield
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
        GlobalHydra.instance().hydra = outer
        version.VersionBase.instance().version_base = base


def _public_variable(name: str, *default: Any) -> Any:
    require_public_variable(name)
    return oc.env(name, *default)


def _open(overrides: Sequence[str], sources: Sources) -> Session:
    path = SearchPath().extended(sources.folders, "--config-dir")
    typed = [parse(override).value() for override in overrides if key_of(override) == SEARCH_PATH]
    path = path.extended(typed[-1], SEARCH_PATH) if typed else path
    config = _find_config(sources, path)
    with as_input_error(f"The config {config} cannot be read" if isinstance(config, Path) else "The config is invalid"):
        entries = read_config(config) if isinstance(config, Path) else config
        path = path if typed else path.extended(search_path_of(entries), SEARCH_PATH)
        file = parse_config(entries, path)
    for name, default in defaults().items():
        if isinstance(value := file.values.get(name, default), dict) != isinstance(default, dict):
            build(Settings, {name: value})  # Raises, in plainer words than Hydra's merge would.
    return Session(path, file, config.stem if isinstance(config, Path) else DEFAULT_NAME)


def _find_config(sources: Sources, path: SearchPath) -> Path | dict[str, Any]:
    if sources.config is not None:
        if sources.name is not None:
            raise InputError("--config and --config-name both name the config to start from. Give one of them.")
        return sources.config
    name = sources.name or DEFAULT_NAME
    if (file := path.own_file(name)) is None and name.removesuffix(".yaml") != DEFAULT_NAME:
        hint = suggest(name, known) if (known := path.own_configs()) else "Add --config-dir with its folder."
        raise InputError(f"--config-name {name} is in no folder of the search path. {hint}")
    return file or {}
