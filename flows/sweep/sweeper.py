"""`-m`: the trials of a sweep, through Hydra's sweepers and launchers."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override, Quote, QuotedString
from omegaconf import DictConfig

from quantmill.errors import InputError
from quantmill.flows.config.arguments import OPTUNA, PATH_KEYS, parse
from quantmill.flows.config.composition import CONFIG_NAME, compose_settings
from quantmill.settings import Settings, changed
from quantmill.tasks.faults import private_api

_LONGEST_NAME = 120
_POINTS_TRIED = 20


@dataclass(frozen=True)
class Trial:
    name: str  # Of its subfolder and its MLflow run.
    settings: Settings


def plan_trials(overrides: Sequence[str]) -> list[Trial]:
    """Compose every trial, so that a mistake in the last is found before the first has run."""
    combinations = list(itertools.product(*(_some_values(parse(override), None) for override in overrides)))
    names = _distinct([_name(words, swept_keys(overrides)) for words in combinations])
    return [trial_named(name, compose_settings(words)) for name, words in zip(names, combinations, strict=True)]


def a_possible_trial(overrides: Sequence[str]) -> Trial:
    """A search chooses its trials as it goes, and some may be refused. Find a mistake that would spoil all."""
    return trial_named("trial", _first_possible(itertools.product(*(_some_values(parse(o)) for o in overrides))))


def some_trials(overrides: Sequence[str]) -> list[Settings]:
    """Return settings that a search may try, with each value of each key in at least one that is not refused."""
    values, found = [_some_values(parse(override)) for override in overrides], []
    for place, words in enumerate(values):
        for word in words if len(words) > 1 else ():
            others = itertools.product(*values[:place], [word], *values[place + 1 :])
            with suppress(InputError):
                found.append(_first_possible(others))
    return found


def _first_possible(combinations: Iterable[Sequence[str]]) -> Settings:
    errors = []
    for words in itertools.islice(combinations, _POINTS_TRIED):
        try:
            return compose_settings(words)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def swept_keys(overrides: Sequence[str]) -> list[str]:
    return [parsed.key_or_group for parsed in map(parse, overrides) if parsed.is_sweep_override()]


def sweep(
    overrides: Sequence[str],
    names: Sequence[str],
    run: Callable[[int, str, DictConfig], list[float] | None],
    objectives: int,
    folder: Path,
) -> None:
    """Call `run`, perhaps in other processes, with each trial's number, name and config. It returns the merits.

    `names` are those of a grid's trials. Hydra insists on a folder for each job, and makes them in `folder`.
    """
    keys, searching = swept_keys(overrides), OPTUNA in overrides

    def launch(config: DictConfig) -> Any:
        hydra = HydraConfig.get()
        number = hydra.job.num
        name = f"{number + 1}_{_name(hydra.overrides.task, keys)}" if searching else names[number]
        found = run(number, name, config)
        return found[0] if found and objectives == 1 else found  # To Optuna, None is a failed trial.

    own = [f"hydra.sweep.dir={QuotedString(str(folder), Quote.single).with_quotes()}"]
    if searching:
        import optuna

        optuna.logging.set_verbosity(logging.ERROR)
        directions = ",".join(["maximize"] * objectives)
        own += [f"hydra.sweeper.direction=[{directions}]", "hydra.sweeper.max_failure_rate=1.0"]
        own += [] if any("sampler.seed=" in word for word in overrides) else ["hydra.sweeper.sampler.seed=0"]
    with private_api("hydra-core", "start a sweep"):  # The compose API has no multirun.
        multirun = cast(Any, GlobalHydra.instance().hydra).multirun
    try:
        multirun(CONFIG_NAME, launch, [*overrides, *own], with_log_configuration=False)
    except ValueError as error:
        if "No trials are completed" not in str(error):  # Each failed trial has said why.
            raise


def trial_named(name: str, settings: Settings) -> Trial:
    return Trial(name, changed(settings, output_dir=str(Path(settings.output_dir) / name)))


def _some_values(override: Override, limit: int | None = _POINTS_TRIED) -> list[str]:
    key = override.get_key_element()
    if override.is_interval_sweep():
        interval: Any = override.value()
        return [f"{key}={interval.start}", f"{key}={interval.end}"]
    if override.is_sweep_override():
        return [f"{key}={value}" for value in itertools.islice(override.sweep_string_iterator(), limit)]
    return [str(override.input_line)]


def _name(overrides: Sequence[str], keys: Sequence[str]) -> str:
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
