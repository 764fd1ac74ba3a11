"""Spearman's rank correlation between the labels and either embedding similarity or a model's one number."""

import math
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

from quantmill.data.input_shapes import is_float
from quantmill.data.samples import Batch, Samples
from quantmill.data.token_roles import embedding, rank, token_roles
from quantmill.errors import InputError
from quantmill.graph.interface import Interface
from quantmill.metrics.scorer import SIGNIFICANCE, USUAL_CAUSE, NotApplicable, Scorer, probe_labels, values_per_sample
from quantmill.settings.data import METRICS

_MIN_SAMPLES = 10
_GOOD_CORRELATION = 0.7


@METRICS.register("spearman", auto=2)
class Spearman(Scorer):
    name = "Spearman"

    def __init__(self, output: str, mask: str | None, paired: bool) -> None:
        self._output, self._mask, self._paired = output, mask, paired
        self._waiting: dict[float, np.ndarray] = {}  # Embeddings whose partner is in a later batch.
        self._predicted: list[float] = []
        self._truths: list[float] = []

    @classmethod
    def create(cls, samples: Samples, interface: Interface, strict: bool) -> Scorer:
        labels, mask = probe_labels(samples), token_roles(interface).get("mask")
        if samples.source.classes or labels.dtype.kind == "U":
            raise NotApplicable("the labels are names, which have no order")
        if samples.source.paired:
            spec = embedding(interface) or interface.outputs[0]
            if rank(spec) in (2, 3):
                return cls(spec.name, mask.name if mask else None, paired=True)
        elif labels.size == len(labels):
            for spec in interface.outputs:
                if is_float(spec) and (values_per_sample(spec) == 1 or (strict and spec.shape is None)):
                    return cls(spec.name, None, paired=False)
        raise NotApplicable("it needs a table of sentence pairs and an embedding, or one number for each label")

    def update(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> None:
        output, labels = batch.trim(outputs[self._output]).astype(np.float64), np.asarray(batch.labels)
        if self._paired:
            self._match(directions(output, batch, self._mask), labels)
        elif output.size == labels.size:
            self._predicted += output.ravel().tolist()
            self._truths += labels.ravel().tolist()
        else:
            raise InputError(
                f"Spearman needs one number for each label, and '{self._output}' has shape {list(output.shape)}. "
                "Set eval.output, or eval.score=none."
            )

    def _match(self, embeddings: np.ndarray, labels: np.ndarray) -> None:
        for vector, (similarity, pair) in zip(embeddings, labels.tolist(), strict=True):
            if pair in self._waiting:
                self._predicted.append(float(vector @ self._waiting.pop(pair)))
                self._truths.append(similarity)
            else:
                self._waiting[pair] = vector

    def result(self) -> dict[str, float]:
        return {"score": float(self.resampled(np.ones((1, self.units)))[0]) if self.units else 0.0}

    @property
    def units(self) -> int:
        return len(self._truths)

    def resampled(self, times: np.ndarray) -> np.ndarray:
        first, second = _centred_ranks(self._predicted, times), _centred_ranks(self._truths, times)
        spread = np.sqrt((times * first**2).sum(axis=1) * (times * second**2).sum(axis=1))
        return np.asarray(np.clip(100 * (times * first * second).sum(axis=1) / np.maximum(spread, 1e-30), 0, 100))

    def chance_warning(self) -> str | None:
        score = self.result()["score"]
        if self.units < _MIN_SAMPLES or score > max(200 / math.sqrt(self.units), 10):
            return None
        # On few samples a good model is within luck of chance too, so Fisher's z test must rule one out.
        good = NormalDist(math.atanh(_GOOD_CORRELATION), math.sqrt(1.06 / (self.units - 3)))
        if good.cdf(math.atanh(score / 100)) > SIGNIFICANCE:
            return None
        return (
            f"The float model's Spearman correlation is {score:.1f}, near chance (0). "
            f"{USUAL_CAUSE}: check the tokenizer and the columns."
        )


def directions(output: np.ndarray, batch: Batch, mask: str | None) -> np.ndarray:
    """Return one direction for each sentence. A sum over real tokens points the same way as their mean."""
    if output.ndim == 3:
        if mask is not None:
            output = np.where(batch.trim(batch.inputs[mask])[..., None] != 0, output, 0)
        output = output.sum(axis=1)
    output = output.reshape(batch.count, -1)
    return output / np.maximum(np.linalg.norm(output, axis=1, keepdims=True), 1e-30)


def _centred_ranks(values: list[float], times: np.ndarray) -> np.ndarray:
    """Return ranks less their mean, where each value counts as a row of `times` says. Equal values share a rank."""
    _, inverse, sizes = np.unique(np.asarray(values), return_inverse=True, return_counts=True)
    counts = np.add.reduceat(times[:, np.argsort(inverse)], np.cumsum(sizes) - sizes, axis=1)
    return np.asarray((np.cumsum(counts, axis=1) - counts / 2)[:, inverse] - times.sum(axis=1, keepdims=True) / 2)
