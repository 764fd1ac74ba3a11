"""What a reader provides: samples by index, and their metadata."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from quantmill.errors import InputError

LABELS = "labels"
IGNORED_TOKEN = -100  # The customary label of a position that no loss or score counts.


@dataclass(frozen=True)
class Sample:
    """Each input is one row of a batch or, where it has the model's full rank, the whole input."""

    inputs: dict[str, np.ndarray]
    label: np.ndarray | None = None


@dataclass(frozen=True)
class Columns:
    """The names of a table's columns that were read."""

    features: tuple[str, ...]
    label: str | None = None


@dataclass(frozen=True)
class Annotations:
    """The labels of a whole task. Unlike class labels, they are not batched, and a sample may lack them."""

    kind: str  # boxes, masks or text.
    origin: Path
    by_index: Mapping[int, Any]  # Boxes, the path of a mask, or a text.
    digest: str
    files: Sequence[Path] = ()
    categories: Mapping[int, str] = field(default_factory=dict)  # Of boxes.


class Source(ABC):
    digest: str  # Of the content, and of the settings that shape it.
    description: str
    has_labels = False
    has_ragged_labels = False  # Samples that could share a batch have labels of different shapes.
    classes: tuple[str, ...] = ()  # When labels were names: the name of each number.
    stackable = True  # False when some input has no batch axis in front.
    paired = False  # Samples 2k and 2k+1 belong together, and each label is (similarity, k).
    next_token = False  # Labels are the tokens themselves, for a language model.
    raw_values = False  # The user did the preprocessing, or forgot to.
    columns: Columns | None = None  # Where several named columns are read in order.
    annotations: Annotations | None = None
    discovers = True  # As `data.discover`. Without it, a task is scored only if its score or its labels are named.
    queries: np.ndarray | None = None  # For ranking: the number of each sample's query.
    config: Mapping[str, Any] = {}  # The published facts that decoding needs: the classes' names, the alphabet.
    settings_used: frozenset[str] = frozenset()  # The fields of DataSettings that have an effect on these samples.

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.padding: dict[str, int] = {}  # The pad value of each array, where a mask makes padding exact.
        self.defaults: dict[str, Callable[[Sample], np.ndarray]] = {}  # The inputs that the data does not hold.
        self._label_shapes: dict[tuple[tuple[int, ...], ...], tuple[int, ...]] = {}

    def note_shapes(self, inputs: tuple[tuple[int, ...], ...], label: tuple[int, ...]) -> None:
        self.has_ragged_labels |= self._label_shapes.setdefault(inputs, label) != label

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def stored(self, index: int) -> Sample:
        """Return a sample as the data holds it."""

    def read(self, index: int) -> Sample:
        """Return a sample with all the model's inputs."""
        sample = self.stored(index)
        return Sample(sample.inputs | {name: make(sample) for name, make in self.defaults.items()}, sample.label)

    def label(self, index: int) -> np.ndarray | None:
        return self.stored(index).label

    def annotation(self, index: int) -> Any:
        return None if self.annotations is None else self.annotations.by_index.get(index)

    def unknown_tokens(self, index: int) -> tuple[int, int] | None:
        """For text, return how many of a sample's tokens are unknown, and how many it has. Special ones don't count."""
        return None

    def name(self, index: int) -> str:
        """Return what a person can find the sample by."""
        return f"sample {index}"

    def fingerprint(self, index: int) -> bytes:
        """Return a hash that is equal for samples with equal inputs."""
        return hash_arrays(value for _, value in sorted(self.stored(index).inputs.items()))


def hash_arrays(arrays: Iterable[np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.digest()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def no_samples(where: object) -> InputError:
    return InputError(f"{where} holds no samples. Give a few hundred real ones.")
