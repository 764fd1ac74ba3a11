"""The choices that quantmill adds to Hydra's own groups. Their keys are those of Hydra's plugins of the same names."""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, DictConfig, OmegaConf

OPTUNA = "hydra/sweeper=optuna"


@dataclass
class RandomSampler:
    _target_: str = "optuna.samplers.RandomSampler"
    seed: int | None = 0


@dataclass
class TpeSampler(RandomSampler):
    _target_: str = "optuna.samplers.TPESampler"
    n_startup_trials: int = 10
    n_ei_candidates: int = 24
    multivariate: bool | None = None


@dataclass
class NsgaiiSampler(RandomSampler):
    _target_: str = "optuna.samplers.NSGAIISampler"
    population_size: int = 50
    mutation_prob: float | None = None
    crossover_prob: float = 0.9
    swapping_prob: float = 0.5


@dataclass
class OptunaSweeper:
    defaults: list[Any] = field(default_factory=lambda: ["_self_", {"sampler": "tpe"}])
    _target_: str | None = None  # Unused. Configs written for Hydra's plugin often repeat it.
    sampler: Any = MISSING
    n_trials: int = 20
    n_jobs: int = 2
    storage: str | None = None
    study_name: str | None = None
    direction: Any = None
    params: dict[str, Any] | None = None


@dataclass
class RayOptions:
    init: dict[str, Any] = field(default_factory=lambda: {"address": None})
    remote: dict[str, Any] = field(default_factory=dict)


@dataclass
class RayLauncher:
    ray: RayOptions = field(default_factory=RayOptions)


def store_hydra_schemas() -> None:
    store = ConfigStore.instance().store
    store("optuna", OptunaSweeper, group="hydra/sweeper", provider="quantmill")
    for name, sampler in dict(tpe=TpeSampler, random=RandomSampler, nsgaii=NsgaiiSampler).items():
        store(name, sampler, group="hydra/sweeper/sampler", provider="quantmill")
    store("ray", RayLauncher, group="hydra/launcher", provider="quantmill")


def is_search(hydra: DictConfig) -> bool:
    return OmegaConf.get_type(hydra.sweeper) is OptunaSweeper
