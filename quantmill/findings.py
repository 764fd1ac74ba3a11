"""What a stage reports: its metrics, warnings and notes, and details for report.html."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Findings:
    metrics: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    score_name: str | None = None
    details: dict[str, Any] = field(default_factory=dict)  # For the report. Must fit in JSON, so no NaN or infinity.

    @classmethod
    def merged(cls, *parts: "Findings") -> "Findings":
        return cls(
            {name: value for part in parts for name, value in part.metrics.items()},
            [warning for part in parts for warning in part.warnings],
            [note for part in parts for note in part.notes],
            next((part.score_name for part in parts if part.score_name), None),
            {name: value for part in parts for name, value in part.details.items()},
        )


def some_of(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


class VerificationError(RuntimeError):
    """The exported file is not what was simulated, or breaks its target's rules. The message names the place."""
