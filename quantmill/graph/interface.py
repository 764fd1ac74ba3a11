"""What a model takes and returns, as plain data."""

from dataclasses import dataclass

Dimension = int | str | None  # A size, a symbol, or unknown.


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str  # A numpy name such as "float32"; "object" for strings, sequences and maps.
    shape: tuple[Dimension, ...] | None  # None when even the rank is unknown.

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.name}: {self.dtype}[{sizes}]"


@dataclass(frozen=True)
class Interface:
    inputs: tuple[TensorSpec, ...]  # Those that must be fed; an input with a stored default is a parameter.
    outputs: tuple[TensorSpec, ...]
