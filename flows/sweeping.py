"""`-m`: one trial for each combination of values, through Hydra's sweeper and launcher."""

import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig

from quantmill.flows.arguments import PATH_KEYS, parse
from quantmill.flows.composing import CONFIG_NAME, compose_settings, to_settings
from quantmill.settings import Settings

Outcome = TypeVar("Outcome")

_LONGEST_NAME = 120


@dataclass(frozen=True)
class Trial:
    name: str  # Of its subfolder and its MLflow run.
    settings: Settings


def plan_trials(overrides: Sequence[str]) -> list[Trial]:
    """Compose every trial, so that a mistake in the last is found before the first has run."""
    parsed = [parse(override) for override in overrides]
    swept = [index for index, override in enumerate(parsed) if override.is_sweep_override()]
    [combinations] = BasicSweeper.split_arguments(parsed, max_batch_size=None)
    names = _distinct([_name([words[index] for index in swept]) for words in combinations])
    return [_trial(name, compose_settings(words)) for name, words in zip(names, combinations, strict=True)]


def sweep(overrides: Sequence[str], planned: Sequence[Trial], run: Callable[[Trial], Outcome]) -> list[Outcome]:
    def launch(config: DictConfig) -> Outcome:
        return run(_trial(planned[HydraConfig.get().job.num].name, to_settings(config)))

    hydra = GlobalHydra.instance().hydra
    assert hydra is not None
    # Hydra insists on a folder for each job. Results go to output_dir, so its own folders are thrown away.
    with tempfile.TemporaryDirectory(prefix="quantmill-sweep-") as folder:
        place = f"hydra.sweep.dir={QuotedString(folder, Quote.single).with_quotes()}"
        batches = hydra.multirun(CONFIG_NAME, launch, [*overrides, place], with_log_configuration=False)
    return [job.return_value for batch in batches for job in batch]


def _trial(name: str, settings: Settings) -> Trial:
    settings.output_dir = str(Path(settings.output_dir) / name)
    return Trial(name, settings)


def _name(overrides: Sequence[str]) -> str:
    """Return, say, `precision-w4a4_train-lsq`: safe in a shell, in a Hydra value and on any file system."""
    parts = []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        shown = Path(value.strip("'")).name if key in PATH_KEYS else value
        parts.append(f"{key}-" + re.sub(r"[^\w.-]+", "-", shown).strip("-."))
    return "_".join(parts).encode()[:_LONGEST_NAME].decode(errors="ignore") or "trial"


def _distinct(names: list[str]) -> list[str]:
    if len({name.casefold() for name in names}) == len(names):
        return names
    return [f"{number}_{name}" for number, name in enumerate(names, start=1)]
