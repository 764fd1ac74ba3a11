"""The base of the scores that judge a whole task's answers: against labels, and against the float model's."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple, Self

import numpy as np

from quantmill.data.samples import Batch, Samples
from quantmill.graph.interface import Interface
from quantmill.metrics.scorer import NotApplicable, Scorer
from quantmill.settings.data import EvalSettings

NO_ANSWER = "The float model gives no answer"  # How such a chance warning begins.


class Tally(NamedTuple):
    """A figure, kept by sample for the bootstrap."""

    units: int
    resampled: Callable[[np.ndarray], np.ndarray]  # As `Scorer.resampled`.

    @property
    def value(self) -> float:
        return float(self.resampled(np.ones((1, self.units)))[0])


class TaskScorer(Scorer):
    kind: str  # Of the answers: boxes, masks, text or rankings.
    tolerance: float  # The points of agreement whose loss costs about one point of the score.
    samples_to_judge = 32  # By the default fallback.

    @property
    def agreement_by(self) -> str:
        return self.name

    def __init__(self, samples: Samples) -> None:
        self.source = samples.source
        self.is_labelled = any(self.truth(int(index)) is not None for index in samples.indices)
        self.answers: dict[int, Any] = {}  # By the sample's index in the source.

    @classmethod
    @abstractmethod
    def for_task(cls, samples: Samples, interface: Interface, evaluation: EvalSettings) -> Self:
        """Return a new scorer, or raise `NotApplicable`."""

    @abstractmethod
    def answer(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> Iterator[Any]:
        """Yield the answer for each real sample."""

    @abstractmethod
    def against_labels(self, pairs: Mapping[int, tuple[Any, Any]]) -> Tally:
        """`pairs` holds the answer and the label of each sample that has one."""

    @abstractmethod
    def agreement(self, reference: Self) -> Tally:
        """Score the answers against the float model's, from 0 to 100 where they are the same."""

    @abstractmethod
    def changes(self, reference: Self) -> Iterator[dict[str, Any]]:
        """Describe each answer that differs from the float model's: its sample's `index`, and a `change` to sort by."""

    def truth(self, index: int) -> Any:
        found = self.source.annotations
        return self.source.annotation(index) if found is not None and found.kind == self.kind else None

    def update(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> None:
        self.answers.update(zip(batch.indices, self.answer(outputs, batch), strict=True))
        vars(self).pop("tally", None)

    @cached_property
    def tally(self) -> Tally:
        pairs = {at: (answer, truth) for at, answer in self.answers.items() if (truth := self.truth(at)) is not None}
        return self.against_labels(pairs) if pairs else Tally(0, lambda times: np.zeros(len(times)))

    def result(self) -> dict[str, float]:
        return {"score": self.tally.value} if self.units else {}

    @property
    def units(self) -> int:
        return self.tally.units

    def resampled(self, times: np.ndarray) -> np.ndarray:
        return self.tally.resampled(times)


class MissingPackage(NotApplicable):
    """The task is known, and the library for its score is not installed."""


def require_package(name: str) -> None:
    if find_spec(name) is None:
        raise MissingPackage(f"it needs {name} (in quantmill's folder, run `pip install '.[scores]'`)")
