"""The two models' predictions: their scores, how often they agree, and the samples on which they differ most."""

import heapq
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from quantmill.data import Batch, Samples
from quantmill.data.token_roles import embedding, token_roles
from quantmill.findings import Findings
from quantmill.graph.interface import Interface
from quantmill.metrics.accuracy import Accuracy, class_numbers
from quantmill.metrics.selection import make_judge
from quantmill.metrics.task import TaskScorer
from quantmill.settings import EvalSettings
from quantmill.stages.sqnr import ErrorSums, as_numbers
from quantmill.stages.verify.evidence import FloatOutputs
from quantmill.stages.verify.task_figures import score_findings

_SHOWN = 8


class Answers:
    """`compared` names the tensors on which a sample's error is measured."""

    def __init__(self, interface: Interface, samples: Samples, evaluation: EvalSettings, compared: list[str]) -> None:
        self._output, self._compared = interface.outputs[0].name, compared
        self._scorers = [make_judge(evaluation, samples, interface) for _ in ("float", "quantized")]
        self._classified = self._scorers[0].output if isinstance(self._scorers[0], Accuracy) else None
        self._embeds = self._classified is None and "ids" in token_roles(interface) and bool(embedding(interface))
        self._same = self._total = self._seen = self._flipped = 0
        self._most_changed: list[dict[str, Any]] = []
        self._float_outputs = FloatOutputs()

    def add(
        self, reference: Mapping[str, Any], result: Mapping[str, Any], held: Mapping[str, Any], batch: Batch
    ) -> None:
        """`result` is what the file serves, and `held` what it gives with the float model's selections."""
        self._float_outputs.add(reference, batch)
        for scorer, outputs in zip(self._scorers, (reference, result), strict=True):
            if scorer is not None:
                scorer.update(outputs, batch)
        if predictions := _predictions(reference[self._output], result[self._output], batch):
            self._same += int((predictions[0] == predictions[1]).sum())
            self._total += predictions[0].size
        if self._classified not in (None, self._output):
            predictions = _predictions(reference[str(self._classified)], result[str(self._classified)], batch)
        changes = list(self._changes(reference, held, batch, None if self._embeds else predictions))
        self._flipped += sum(change.get("before") != change.get("after") for change in changes)
        self._most_changed = heapq.nsmallest(_SHOWN, self._most_changed + changes, key=_least_changed_last)
        self._seen += batch.count

    def _changes(
        self,
        reference: Mapping[str, Any],
        result: Mapping[str, Any],
        batch: Batch,
        predictions: list[np.ndarray] | None,
    ) -> Iterator[dict[str, Any]]:
        pairs = [[_by_sample(side[name], batch) for side in (reference, result)] for name in self._compared]
        pairs = [pair for pair in pairs if all(pair)]
        labels = class_numbers(batch.labels) if self._classified and batch.labels is not None else None
        for row in range(batch.count if pairs else 0):
            sqnr_db = min(_sqnr_db(before[row], after[row]) for before, after in pairs)
            change: dict[str, Any] = {"position": self._seen + row, "sqnr_db": sqnr_db}
            if predictions and predictions[0].size == batch.count and predictions[0].dtype.kind in "biu":
                change["before"], change["after"] = (int(side.flat[row]) for side in predictions)
                change["label"] = None if labels is None else int(labels[row])
            yield change

    def findings(self) -> Findings:
        findings = Findings({"agreement": 100 * self._same / self._total} if self._total else {})
        findings.details["changed"] = {"flipped": self._flipped, "samples": self._most_changed}
        findings.details |= self._float_outputs.details
        before, after = self._scorers
        if before is None or after is None:
            return findings
        if isinstance(after, TaskScorer):  # Its own agreement takes the place of that of the highest output.
            findings.metrics.clear()
        return Findings.merged(findings, score_findings(before, after))


def _least_changed_last(change: dict[str, Any]) -> tuple[bool, float]:
    return change.get("before") == change.get("after"), change["sqnr_db"]


def _sqnr_db(reference: torch.Tensor, result: torch.Tensor) -> float:
    error_sums = ErrorSums()
    error_sums.add(reference, result)
    return error_sums.sqnr_db


def _by_sample(output: Any, batch: Batch) -> list[torch.Tensor]:
    """Return nothing for an output that has no batch axis in front."""
    tensor, size = as_numbers(output), batch.count + batch.padding
    if tensor.shape[:1] != (size,):
        return [tensor] if batch.count == 1 else []
    if batch.visible is not None and tensor.shape[:-1] == batch.visible.shape:
        return [row[visible] for row, visible in zip(tensor, batch.visible, strict=True)]
    return list(tensor)


def _predictions(reference: Any, result: Any, batch: Batch) -> list[np.ndarray] | None:
    if not (isinstance(reference, np.ndarray) and isinstance(result, np.ndarray) and reference.shape == result.shape):
        return None
    sides = [np.asarray(batch.trim(side)) for side in (reference, result)]
    if reference.dtype.kind != "f":
        return sides
    return [side.argmax(-1) for side in sides] if reference.ndim in (2, 3) and reference.shape[-1] > 1 else None
