"""What a finished run hands back, from Python and from the flow alike. It imports nothing heavy."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import quantmill

if TYPE_CHECKING:
    from quantmill.quantization import Plan

TASK_SCORES = ("mAP", "WER", "chrF", "nDCG@10", "mIoU")
HEADLINES = {
    "float_score": ("float score", "{:.2f}"),
    "score": ("score", "{:.2f}"),
    "sqnr_db": ("SQNR", "{:.1f} dB"),
    "kl": ("KL", "{:#.3g}"),
    "size_mb": ("size", "{:.3g} MB"),
    "size_ratio": ("size ratio", "{:.2f}x"),
    "speedup": ("speedup", "{:.2f}x"),
}


@dataclass(frozen=True)
class Registration:
    """The version of a registered model that holds a run's file.

    Attributes:
        name: As `model.name`.
        version: Its number.
        alias: As `registry.alias`.
        holds_alias: Whether the alias pointed to this version when the run ended.
        is_new: False if an earlier run had registered the same file.
        summary: What happened, in words.
    """

    name: str
    version: int
    alias: str
    holds_alias: bool
    is_new: bool
    summary: str


@dataclass(frozen=True)
class Result:
    """The outcome of a run.

    Attributes:
        model_path: The exported model.onnx or, for a chat model, the graph that takes a prompt.
        metrics: As in metrics.json.
        warnings: What is wrong with the inputs or the file, each with a remedy.
        notes: What the run did.
        missed: A sentence for each gate that was missed.
        score_name: The name of the task score, if there is one.
        score_sign: 1 if a higher score is better, -1 if a lower is, and 0 without a score.
        has_eval: Whether the metrics come from evaluation data, and not from held-out samples.
        files: What was written in `output_dir`.
        run_id: The MLflow run, if one was logged.
        registered: The version in MLflow's registry, if the file has one under `model.name`.
    """

    model_path: Path
    metrics: dict[str, float]
    warnings: list[str]
    notes: list[str]
    missed: list[str] = field(default_factory=list)
    score_name: str | None = None
    score_sign: int = 0
    has_eval: bool = False
    files: list[str] = field(default_factory=list)
    run_id: str | None = None
    registered: Registration | None = None

    @property
    def output_dir(self) -> str:
        is_nested = self.model_path.name not in self.files and self.model_path.parent.name in self.files
        return str(self.model_path.parents[is_nested])  # As in an export that keeps its graphs in onnx/.

    @cached_property
    def plan(self) -> "Plan":
        """The plan that was exported. After a flow, or in another process, it is read from `output_dir`."""
        return quantmill.load_plan(self.output_dir)

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-ready content, without the plan."""
        return dataclasses.asdict(self) | {"model_path": str(self.model_path)}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        registered = content.get("registered") and Registration(**content["registered"])
        typed: dict[str, Any] = {"model_path": Path(content["model_path"]), "registered": registered}
        return cls(**content | typed)


def cell(metrics: Mapping[str, float], name: str | None, form: str) -> str:
    if name is None or name not in metrics:
        return ""
    return (form.replace(".3g", ".0f") if metrics[name] >= 100 else form).format(metrics[name])
