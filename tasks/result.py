"""What a finished run hands back."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    metrics: dict[str, float]
    score_name: str | None
    notes: list[str]
    files: list[Path]
    run_id: str  # In MLflow.
