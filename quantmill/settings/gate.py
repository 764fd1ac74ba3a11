"""What the exported file must meet."""

import math
from dataclasses import dataclass, fields

from quantmill.errors import InputError, require_positive


@dataclass(frozen=True)
class GateSettings:
    min_sqnr_db: float | None = None
    max_drop: float | None = None  # Points of the score, in its worse direction.
    min_speedup: float | None = None
    max_size_mb: float | None = None
    max_kl: float | None = None  # Of a chat model: nats a token.

    def __post_init__(self) -> None:
        for name, bound in self.stated().items():
            if name in ("min_speedup", "max_size_mb", "max_kl"):
                require_positive(f"gate.{name}", bound)
            elif not math.isfinite(bound):
                raise InputError(f"gate.{name} is {bound}. Give a finite number, or null for no gate.")

    @property
    def is_on_accuracy(self) -> bool:
        return self.min_sqnr_db is not None or self.max_drop is not None

    def stated(self) -> dict[str, float]:
        return {field.name: bound for field in fields(self) if (bound := getattr(self, field.name)) is not None}
