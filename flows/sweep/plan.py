"""The trials of a sweep: their overrides, settings, names and folders."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from quantmill.errors import InputError
from quantmill.flows.config.arguments import PATH_KEYS, parse, some_values
from quantmill.flows.config.composition import compose_config, resolving, to_settings
from quantmill.flows.config.hydra_schemas import OPTUNA
from quantmill.settings import Settings, changed

_FOLDER = "hydra.sweep.dir"
_LONGEST_NAME = 120
_POINTS_TRIED = 20


@dataclass(frozen=True)
class Trial:
    name: str  # Of its subfolder and its MLflow run.
    overrides: Sequence[str]
    settings: Settings
    root: Path  # The sweep's folder.


def plan_trials(overrides: Sequence[str]) -> list[Trial]:
    """Compose every trial, so that a mistake in the last is found before the first has run."""
    for override in (override for override in overrides if parse(override).is_interval_sweep()):
        raise InputError(
            f"{override.lstrip('+')} cannot be counted through. List the values, or search them with {OPTUNA}."
        )
    combinations, keys = list(itertools.product(*map(some_values, overrides))), swept_keys(overrides)
    configs = [_numbered(words, number) for number, words in enumerate(combinations)]
    names = [
        _subdir(config) or name_by_values(words, keys) for config, words in zip(configs, combinations, strict=True)
    ]
    return list(map(_trial, _distinct(names), combinations, configs))


def proposed_trial(words: Sequence[str], number: int, name: str, taken: Collection[str] = ()) -> Trial:
    """Return a trial of a search. `name` stands unless `hydra.sweep.subdir` gives one that is not `taken`."""
    subdir = _subdir(config := _numbered(words, number))
    return _trial(subdir if subdir and subdir not in taken else name, words, config)


def some_trials(overrides: Sequence[str]) -> list[Trial]:
    """A search chooses its trials as it goes, and some may be refused. Find a mistake that would spoil all.

    Return trials that it may try, with each value of each key in at least one that is not refused.
    """
    values = [some_values(override, _POINTS_TRIED) for override in overrides]
    found = [_first_possible(itertools.product(*values))]
    for place, words in enumerate(values):
        for word in words:
            if not any(word in trial.overrides for trial in found):
                with suppress(InputError):
                    found.append(_first_possible(itertools.product(*values[:place], [word], *values[place + 1 :])))
    return found


def swept_keys(overrides: Sequence[str]) -> list[str]:
    return [parsed.key_or_group for parsed in map(parse, overrides) if parsed.is_sweep_override()]


def _first_possible(combinations: Iterable[Sequence[str]]) -> Trial:
    errors = []
    for words in itertools.islice(combinations, _POINTS_TRIED):
        try:
            return proposed_trial(words, 0, "trial")
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _numbered(words: Sequence[str], number: int) -> DictConfig:
    config = compose_config(words)
    config.hydra.job.num = config.hydra.job.id = number
    return config


def _subdir(config: DictConfig) -> str:
    with resolving(config, _FOLDER):
        return config.hydra.sweep.subdir


def _trial(name: str, words: Sequence[str], config: DictConfig) -> Trial:
    root = Path((settings := to_settings(config, _FOLDER)).output_dir)
    return Trial(name, words, changed(settings, output_dir=str(root / name)), root)


def name_by_values(overrides: Sequence[str], keys: Sequence[str]) -> str:
    """Return, say, `precision-w4a4_train-lsq`: safe in a shell, in a Hydra value and on any file system."""
    parts = []
    for key, _, value in (override.lstrip("+").partition("=") for override in overrides):
        if key in keys:
            shown = Path(value.strip("'")).name if key in PATH_KEYS else value
            with suppress(ValueError):
                shown = f"{float(shown):.6g}" if "." in shown else shown
            parts.append(f"{key}-" + re.sub(r"[^\w.-]+", "-", shown).strip("-."))
    return "_".join(parts).encode()[:_LONGEST_NAME].decode(errors="ignore") or "trial"


def _distinct(names: list[str]) -> list[str]:
    if len({name.casefold() for name in names}) == len(names):
        return names
    return [f"{number}_{name}" for number, name in enumerate(names, start=1)]
