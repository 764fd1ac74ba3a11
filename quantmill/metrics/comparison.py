"""What a quantized model loses against the float one: by its score or, without labels, by its agreement."""

import math
from typing import NamedTuple

import numpy as np

from quantmill.metrics.bootstrap import resamplings, score_changes
from quantmill.metrics.scorer import Scorer
from quantmill.metrics.task import TaskScorer


class Drop(NamedTuple):
    points: float
    replicates: np.ndarray | None  # By paired bootstrap.

    @property
    def standard_error(self) -> float:
        return 0.0 if self.replicates is None else float(np.std(self.replicates[np.isfinite(self.replicates)]))


def score_drop(before: Scorer, after: Scorer) -> Drop | None:
    """Return None if no sample had a label."""
    if "score" not in (reference := before.result()):
        return None
    sign, changes = 1 if after.higher_is_better else -1, score_changes(before, after)
    points = sign * (reference["score"] - after.result()["score"])
    return Drop(points if math.isfinite(points) else math.inf, None if changes is None else -sign * changes)


def disagreement(before: Scorer, after: Scorer) -> Drop | None:
    """Return 100 less the agreement. None unless a task is known, and the float model gave an answer to compare."""
    if not (isinstance(before, TaskScorer) and isinstance(after, TaskScorer) and before.answers):
        return None
    if not (tally := after.agreement(before)).units:
        return None
    replicates = [100 - tally.resampled(times) for times in resamplings(tally.units)] if tally.units > 1 else None
    return Drop(max(100 - tally.value, 0), np.concatenate(replicates) if replicates else None)
