"""What training selects its best state by: the SQNR, the user's loss or the task's score, on held-out samples."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from quantmill import ops
from quantmill.data import Samples, first
from quantmill.errors import InputError
from quantmill.executor import TorchExecutor
from quantmill.metrics import Scorer, make_scorer
from quantmill.ort_session import Runner
from quantmill.settings import EvalSettings, TrainSettings
from quantmill.stages.rng import repeatable
from quantmill.stages.sqnr import Evaluator
from quantmill.stages.training.own_loss import OwnLoss, labels_of

VALIDATION_SAMPLES = 64  # For the SQNR. A loss or a score is noisier, and takes all.
SQNR, LOSS, SCORE = "held_out_sqnr_db", "held_out_loss", "held_out_score"

Merit = list[float]  # Higher is better, and a later entry breaks a tie.


class Validator:
    def __init__(
        self, executor: TorchExecutor, samples: Samples, settings: TrainSettings, evaluation: EvalSettings
    ) -> None:
        self._samples, self._evaluation = samples, evaluation
        self._evaluator = Evaluator(executor, samples, VALIDATION_SAMPLES)
        self.metric = {"sqnr": SQNR, "loss": LOSS, "score": SCORE}[settings.selects_by]
        self._loss = OwnLoss(settings.loss, executor.device) if self.metric == LOSS else None
        is_lowered = not _scorer(evaluation, samples).higher_is_better if self.metric == SCORE else self.metric == LOSS
        self._sign = -1 if is_lowered else 1

    @torch.no_grad()
    def measure(self, executor: TorchExecutor) -> dict[str, float]:
        metrics = {SQNR: self._evaluator.sqnr_db(executor)}
        if self.metric != SQNR:
            with repeatable(executor.device):
                metrics[self.metric] = self._mean_loss(executor, self._loss) if self._loss else self._score(executor)
        return metrics

    def merit(self, metrics: Mapping[str, float]) -> Merit:
        return merit_of(self._sign * metrics[self.metric], metrics[SQNR])

    def gains(self, start: Mapping[str, float], best: Mapping[str, float]) -> dict[str, float]:
        """All are 0 if training was withdrawn."""
        gains = {"training_gain_db": best[SQNR] - start[SQNR]}
        if self.metric != SQNR:
            gain = self._sign * (best[self.metric] - start[self.metric]) if best is not start else 0.0
            gains[self.metric.replace("held_out", "training_gain")] = gain
        return gains

    def _mean_loss(self, executor: TorchExecutor, loss: OwnLoss) -> float:
        total = 0.0
        for batch in replace(self._samples, ragged_labels=True).batches():
            teacher = executor.run(batch.inputs, quantized=False) if loss.takes_teacher else None
            labels = labels_of(batch, executor.device)
            total += batch.count * float(loss(executor.run(batch.inputs), labels, teacher, batch))
        return total / len(self._samples)

    def _score(self, executor: TorchExecutor) -> float:
        scorer = _scorer(self._evaluation, self._samples)
        for batch in self._samples.batches():
            scorer.update({name: ops.to_numpy(value) for name, value in executor.run(batch.inputs).items()}, batch)
        return scorer.result()["score"]


def merit_of(*values: float) -> Merit:
    return [-math.inf if math.isnan(value) else value for value in values]


def require_selectable(settings: TrainSettings, evaluation: EvalSettings, samples: Samples, run: Runner) -> None:
    """Try the loss and the score on the float model, so that a mistake in either shows before the work."""
    if settings.selects_by == "score":
        _scorer(evaluation, samples)
    if settings.loss is None:
        return
    loss = OwnLoss(settings.loss, torch.device("cpu"))
    batch = next(first(replace(samples, ragged_labels=True), 2).batches())
    if batch.labels is None and not loss.takes_teacher:
        raise InputError(
            "train.loss gets no labels, as the data has none. Give labelled data as data.path (eval.path is never "
            "trained on), or take the float model's outputs through an argument named teacher."
        )
    teacher = {name: ops.to_torch(value) for name, value in run(batch.inputs).items()}
    with torch.enable_grad():
        student = {name: _trainable(value) for name, value in teacher.items()}
        loss(student, labels_of(batch), teacher if loss.takes_teacher else None, batch)


def _trainable(output: Any) -> Any:
    is_float = isinstance(output, torch.Tensor) and output.is_floating_point()
    return output.clone().requires_grad_().clone() if is_float else output  # No leaf, as a loss may write to it.


def _scorer(evaluation: EvalSettings, samples: Samples) -> Scorer:
    if (scorer := make_scorer(evaluation, samples, samples.interface)) is None:
        raise InputError(
            "train.select=score finds nothing to score in data.path, and never selects on eval.path. Give labelled "
            "data there, or name an eval.score that applies."
        )
    return scorer
