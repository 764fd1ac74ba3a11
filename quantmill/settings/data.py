"""Where samples come from, and how they are scored."""

from dataclasses import dataclass


@dataclass
class DataSettings:
    path: str | None = None
    samples: int = 128
    batch_size: int = 8


@dataclass
class EvalSettings:
    path: str | None = None
