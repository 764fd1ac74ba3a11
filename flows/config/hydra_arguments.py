"""Arguments that set Hydra's own config, checked as strictly as the settings are."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from quantmill.credentials import refuse_credentials
from quantmill.errors import InputError, suggest
from quantmill.flows.config.arguments import key_of, parse
from quantmill.flows.config.hydra_schemas import OPTUNA, OptunaSweeper

SEARCH_PATH = "hydra.searchpath"
_DIRS = ("hydra.run.dir", "hydra.sweep.dir")
# Text that may hold any character, and also interpolations.
_TEXT_KEYS = (*_DIRS, "hydra.sweep.subdir", "hydra.sweeper.storage", "hydra.sweeper.study_name")
_NEEDED = {f"hydra.sweeper.{item.name}": OPTUNA for item in dataclasses.fields(OptunaSweeper)}
_NEEDED |= {"hydra.launcher.n_jobs": "hydra/launcher=joblib", "hydra.launcher.ray": "hydra/launcher=ray"}


def is_for_hydra(word: str) -> bool:
    return "=" in word and key_of(word).startswith(("hydra.", "hydra/"))


def is_for_sweeps(word: str) -> bool:
    return key_of(word).replace("/", ".").startswith(("hydra.launcher", "hydra.sweep"))


def group_overrides(words: Sequence[str]) -> list[str]:
    return list({key_of(word): _single(word) for word in words if key_of(word).startswith("hydra/")}.values())


def value_overrides(words: Sequence[str], hydra: DictConfig) -> list[str]:
    """`hydra` is the node that the chosen groups give."""
    overrides = {}
    for key, _, value in (word.lstrip("+").partition("=") for word in words):
        if key.startswith("hydra.") and key != SEARCH_PATH:
            refuse_credentials({key.rpartition(".")[2]: value}, key.rpartition(".")[0] + ".")
            _require_known(key, hydra)
            if key in _TEXT_KEYS and value != "null" and not value.startswith(("'", '"')):
                value = QuotedString(value, Quote.single).with_quotes()
            overrides[key] = _single(f"++{key}={value}")
    return list(overrides.values())


def output_dir_overrides(words: Sequence[str], hydra: DictConfig) -> list[str]:
    """A typed output_dir beats a folder that a file gives Hydra, unless that is built on it."""
    typed, overrides = set(map(key_of, words)), []
    for key in _DIRS if "output_dir" in typed else ():
        if not any(name in unresolved(hydra, key) for name in ("${output_dir}", "${hydra.run.dir}")):
            if key in typed:
                raise InputError(f"output_dir and {key} both say where the results go. Give one of them.")
            overrides.append(f"{key}=${{output_dir}}")
    return overrides


def unresolved(hydra: DictConfig, key: str) -> str:
    section, name = key.split(".")[1:]
    plain: Any = OmegaConf.to_container(hydra[section])
    return str(plain[name])


def sweeper_arguments(hydra: DictConfig) -> list[str]:
    """Return `hydra.sweeper.params` as if they were typed."""
    params: Any = OmegaConf.select(hydra, "sweeper.params") or {}
    return [f"{key}={'null' if value is None else value}" for key, value in params.items()]


def require_own_log(hydra: DictConfig) -> None:
    if hydra.verbose or hydra.job_logging.get("root") or hydra.hydra_logging.get("root"):
        raise InputError(
            "quantmill prints its own log, and keeps it in Prefect. Leave out hydra.verbose, hydra/job_logging and "
            "hydra/hydra_logging."
        )


def _single(override: str) -> str:
    if parse(override).is_sweep_override():
        raise InputError(f"{key_of(override)} cannot be swept. Give it one value.")
    return override


def _require_known(key: str, hydra: DictConfig) -> None:
    """A section with a schema takes only its own keys, with `+` or without. A map takes any."""
    node: Any = hydra
    names = key.split(".")
    for depth, name in enumerate(names[1:], start=2):
        if not isinstance(node, DictConfig) or not dataclasses.is_dataclass(OmegaConf.get_type(node)):
            return
        if name not in (known := list(map(str, node))):
            if needed := _NEEDED.get(".".join(names[:depth])):
                raise InputError(f"{key} needs {needed}. Add it.")
            raise InputError(f"There is no setting {key}. {suggest(name, known)}")
        if depth < len(names):
            node = node.get(name)
