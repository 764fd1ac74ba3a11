"""The figures of training's steps, thinned to what a chart can show."""

import math
import statistics
from collections import defaultdict

from quantmill.stages.findings import Findings

_DRAWN = ("block_loss", "train_loss", "held_out_sqnr_db")
_MOST_POINTS = 200


class TrainingCurves:
    def __init__(self) -> None:
        self._points: dict[str, list[tuple[int, float]]] = defaultdict(list)

    def add(self, step: int, figures: dict[str, float]) -> None:
        for name in _DRAWN:
            if math.isfinite(figures.get(name, math.nan)):
                self._points[name].append((step, figures[name]))

    def findings(self) -> Findings:
        return Findings(details={"training": {name: _thinned(points) for name, points in self._points.items()}})


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    size = math.ceil(len(points) / _MOST_POINTS)
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(run[-1][0], statistics.fmean(value for _, value in run)) for run in runs]
