"""The interface of a metric, and its adapter for plain functions and classes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from quantmill.data.input_shapes import fixed, is_float
from quantmill.data.nested import boxed
from quantmill.data.readers.arrays import to_numpy
from quantmill.data.samples import Batch, Samples
from quantmill.data.source import Source
from quantmill.data.token_roles import rank
from quantmill.errors import InputError
from quantmill.graph.interface import Interface, TensorSpec
from quantmill.plugins import blamed_on

USUAL_CAUSE = "Wrong preprocessing is the usual cause"
SIGNIFICANCE = 0.05  # Of the tests that call a float model's score near chance.
_LABELS_PROBED = 256


class NotApplicable(InputError):
    """A clause that says why a metric does not apply to this model and data."""


class Scorer(ABC):
    """Scores one model on one pass over the samples."""

    name: str
    higher_is_better = True

    @classmethod
    def create(cls, samples: Samples, interface: Interface, strict: bool) -> "Scorer":
        """Return a new scorer, or raise `NotApplicable`. `strict` is False when `eval.score=auto` tries it."""
        return cls()

    @abstractmethod
    def update(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> None:
        """Count one batch. The outputs are as the model gave them, padding included."""

    @abstractmethod
    def result(self) -> dict[str, float]:
        """Return "score", and any others under names that begin with "score_"."""

    @property
    def units(self) -> int:
        """How many parts of the score a bootstrap can draw from: samples, as a rule. With 0, there is no interval."""
        return 0

    def resampled(self, times: np.ndarray) -> np.ndarray:
        """Return a score for each row of `times`, which says how often each unit counts."""
        raise NotImplementedError

    def chance_warning(self) -> str | None:
        """After a pass with the float model, say so if its score is no better than guessing."""
        return None


class FunctionScorer(Scorer):
    """A function of one batch, whose results are averaged; or a class with `update` and `result`."""

    def __init__(self, found: Any, score: str, higher_is_better: bool, source: Source | None = None) -> None:
        self.name, self.higher_is_better = score.rpartition(".")[2], higher_is_better
        self._what, self._source = f"eval.score={score}", source
        with blamed_on(self._what):
            instance: Any = found() if isinstance(found, type) else None
            self._call = getattr(instance, "update", found)
        self._instance: Any = instance
        self._values: list[float] = []  # One for each sample if the function gives that, else one for each batch.
        self._counts: list[int] = []

    def update(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> None:
        labels = batch.labels
        if labels is None and self._source is not None and self._source.annotations is not None:
            labels = boxed([self._source.annotation(index) for index in batch.indices])
        with blamed_on(self._what):
            value = self._call({name: batch.trim(output) for name, output in outputs.items()}, labels)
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


def probe_labels(samples: Samples) -> np.ndarray:
    """Return labels from all over the selection."""
    if not samples.has_labels or not len(samples):
        raise NotApplicable("the data has no labels")
    step = math.ceil(len(samples) / _LABELS_PROBED)
    found = [np.asarray(samples.source.label(int(index))) for index in samples.indices[::step]]
    if found[0].dtype == object:
        raise NotApplicable("the labels are maps or lists")
    if not samples.source.stackable and found[0].ndim == 1 and len({label.size for label in found} | {1}) > 1:
        together = np.concatenate([label.ravel() for label in found])
        first = samples.source.read(int(samples.indices[0])).inputs[samples.interface.inputs[0].name]
        if first.ndim == rank(samples.interface.inputs[0]) and first.shape[:1] == found[0].shape:
            return together  # Each sample is itself a batch.
    if len({label.shape for label in found}) > 1:
        raise NotApplicable("the labels differ in shape")
    return np.stack(found)


def values_per_sample(spec: TensorSpec) -> int | None:
    """Return how many values an output has for each sample: 0 if that is open, None if they form no vector."""
    if spec.shape is None or spec.dtype == "object":
        return None
    sizes = [fixed(size) for size in spec.shape[1:] if size != 1]
    if len(sizes) > 1 or (sizes and not is_float(spec) and spec.dtype not in ("uint8", "int8")):
        return None
    return (sizes[0] or 0) if sizes else 1
