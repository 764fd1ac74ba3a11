"""What a stage is: its declaration, what it is given and what it returns."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from quantmill.findings import Findings
from quantmill.graph import PreparedModel
from quantmill.pipeline.inputs import Inputs
from quantmill.quantization import Plan
from quantmill.settings import Override, Settings
from quantmill.stages.calibration import Statistics
from quantmill.stages.refine import RefinedSqnr

# What stages hand to each other. A stage's function takes those that it reads as arguments of these names.
ARTIFACTS = ("model", "plan", "statistics", "exported", "decoder", "text", "weights", "traced")


@dataclass(frozen=True)
class Decisions:
    """What stages decided for those after them. It is small, so a runner can read it without loading a model."""

    observed: list[str] | None = None  # By dispatch: the tensors that calibration needs statistics of.
    may_overflow: bool | None = None  # By dispatch: whether an x86 kernel without VNNI could saturate.
    is_full_range: bool | None = None  # By read: the plan is from before its target had a pair limit.
    refined: RefinedSqnr | None = None  # By refine.
    overrides: list[Override] | None = None  # By search.
    train_steps: int | None = None  # By budget.
    kl: float | None = None  # By quantize, for a chat model: simulated on held-out text.
    shares: bool | None = None  # For one of several graphs: it takes the weights that an earlier one has too.
    losses: dict[str, float] | None = None  # By judge, for an encoder and a decoder: on held-out samples.

    def updated(self, later: "Decisions") -> "Decisions":
        return dataclasses.replace(self, **{name: value for name, value in vars(later).items() if value is not None})


@dataclass(frozen=True)
class Context:
    """What a runner gives a stage's function, beside the artifacts."""

    settings: Settings
    decisions: Decisions
    inputs: Inputs
    device: torch.device
    folder: Path  # Empty, for the files of an export.
    is_cached: bool = False  # Whether runs with other settings may reuse the result.
    checkpoints: Callable[[], Path | None] = lambda: None  # A folder that outlives a killed run.
    log_metrics: Callable[[Mapping[str, float], int], None] = lambda metrics, step: None


@dataclass(frozen=True)
class StageResult:
    summary: str  # A few words for the log.
    model: PreparedModel | None = None
    plan: Plan | None = None
    statistics: Statistics | None = None
    exported: Path | None = None
    findings: Findings = field(default_factory=Findings)
    decisions: Decisions = field(default_factory=Decisions)
    history: list[tuple[int, dict[str, float]]] = field(default_factory=list)  # What went to `log_metrics`.
    # A chat model's. Like `exported`, each is the stage's own folder.
    decoder: Path | None = None
    text: Path | None = None
    weights: Path | None = None
    traced: Path | None = None  # Of an encoder and a decoder: each graph's samples.

    def artifacts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ARTIFACTS if getattr(self, name) is not None}


@dataclass(frozen=True)
class Stage:
    """A step of the pipeline. Its cache key covers its artifacts and all that the fields below name."""

    function: Callable[..., StageResult]
    placement: str  # The key under `placement` that sends it to a work pool.
    settings: tuple[str, ...] = ()  # Dotted attributes of `Settings`. With a leading "-", one to leave out.
    samples: tuple[str, ...] = ()  # Parts of the data's split.
    inputs: tuple[str, ...] = ()  # Dotted attributes of `Inputs`.
    decisions: tuple[str, ...] = ()
    on_device: bool = False  # It computes in torch, on a GPU if there is one.
    in_runtime: bool = False  # It runs the exported file, so the processor and the runtime's version matter.
    is_timed: bool = False  # It needs the machine to itself.
    may_replan: bool = False  # It may dispatch again, and so lose an edit of the plan.
    when: Callable[[Settings, Decisions], bool] = lambda settings, decisions: True

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def artifacts(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)[1:]


def declared_in(
    table: dict[str, Stage], placement: str, **declaration: Any
) -> Callable[[Callable[..., StageResult]], Stage]:
    return lambda function: table.setdefault(function.__name__, Stage(function, placement, **declaration))


def verifies(settings: Settings, decisions: Decisions) -> bool:
    """The `when` of the verify stages of every kind of model."""
    return settings.verify.method != "none"
