"""What every score provides, and the user's own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from quantmill.data.batch import Batch
from quantmill.data.readers.arrays import to_numpy
from quantmill.errors import InputError
from quantmill.plugins import blamed_on, resolve

USUAL_CAUSE = "Wrong preprocessing is the usual cause"
SIGNIFICANCE = 0.05  # The most often that bad luck gets a good model called no better than chance.


class Scorer(ABC):
    """Scores one model on one pass over the samples."""

    name: str
    higher_is_better = True

    @abstractmethod
    def update(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> None:
        """Count one batch. The outputs are as the model gave them, padding included."""

    @abstractmethod
    def result(self) -> dict[str, float]:
        """Return "score", and any others under names that begin with "score_"."""

    @property
    @abstractmethod
    def units(self) -> int:
        """How many parts of the score a bootstrap can draw from: samples, as a rule."""

    @abstractmethod
    def resampled(self, times: np.ndarray) -> np.ndarray:
        """Return a score for each row of `times`, which says how often each unit counts."""

    def chance_warning(self) -> str | None:
        """After a pass with the float model, say so if its score is no better than guessing."""
        return None


class UserScorer(Scorer):
    """A function of one batch, whose results are averaged; or a class with `update` and `result`."""

    def __init__(self, dotted_path: str, higher_is_better: bool) -> None:
        self.name, self.higher_is_better = dotted_path.rpartition(".")[2], higher_is_better
        self._what = f"eval.score={dotted_path}"
        found = resolve("eval.score", dotted_path)
        with blamed_on(self._what):
            instance: Any = found() if isinstance(found, type) else None
            self._call = getattr(instance, "update", found)
        self._instance: Any = instance
        self._values: list[float] = []  # One for each sample if the function gives that, else one for each batch.
        self._counts: list[int] = []

    def update(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> None:
        with blamed_on(self._what):
            value = self._call({name: batch.trim(output) for name, output in outputs.items()}, batch.labels)
            if self._instance is None:
                values = self._numbers(value)
                by_sample = values.shape[:1] == (batch.count,)
                self._values += values.reshape(batch.count if by_sample else 1, -1).mean(axis=1).tolist()
                self._counts += [1] * batch.count if by_sample else [batch.count]

    def result(self) -> dict[str, float]:
        if self._instance is None:
            return {"score": float(self.resampled(np.ones(self.units)))}
        with blamed_on(self._what):
            return {"score": float(self._numbers(self._instance.result()).mean())}

    @property
    def units(self) -> int:
        return len(self._values)

    def resampled(self, times: np.ndarray) -> np.ndarray:
        return np.asarray(times @ np.multiply(self._values, self._counts) / np.maximum(times @ self._counts, 1))

    def _numbers(self, value: object) -> np.ndarray:
        values = to_numpy(value)
        if values.dtype.kind not in "biuf" or not values.size or not math.isfinite(values.mean()):
            raise InputError(f"{self._what} returned {value!r}. Return a finite number, or one for each sample.")
        return values.astype(np.float64)
