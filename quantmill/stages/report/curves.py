"""The training curves, thinned to what a chart can show."""

import math
import statistics
from collections import defaultdict

from quantmill.findings import Findings

_DRAWN = ("block_loss", "train_loss", "held_out_sqnr_db")
_GAINS = {
    "training_gain_loss": "a loss lower by {:.3g}",
    "training_gain_score": "a score better by {:.3g}",
    "training_gain_db": "{:+.1f} dB",
}
_MAX_POINTS = 200


class TrainingCurves:
    def __init__(self) -> None:
        self._points: dict[str, list[tuple[int, float]]] = defaultdict(list)
        self._gains: dict[str, float] = {}
        self._has_nan_loss = False

    def add(self, step: int, figures: dict[str, float]) -> None:
        self._gains |= {name: figures[name] for name in _GAINS if name in figures}
        self._has_nan_loss |= step == 0 and math.isnan(figures.get("held_out_loss", 0))
        for name in _DRAWN:
            if math.isfinite(figures.get(name, math.nan)):
                self._points[name].append((step, figures[name]))

    def findings(self) -> Findings:
        findings = Findings(details={"training": {name: _thinned(points) for name, points in self._points.items()}})
        if any(self._gains.values()):
            gains = ", ".join(_GAINS[name].format(gain) for name, gain in self._gains.items() if gain)
            findings.notes.append(f"Training, simulated on held-out samples: {gains}.")
        elif self._gains:
            aim = "improve the score" if "training_gain_score" in self._gains else "lower the error"
            findings.warnings.append(f"Training did not {aim} on held-out samples, so it was withdrawn.")
        if self._has_nan_loss:
            findings.warnings.append(
                "train.loss was NaN on the held-out samples before training. Check it on the float model's outputs."
            )
        return findings


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    size = math.ceil(len(points) / _MAX_POINTS)
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(run[-1][0], statistics.fmean(value for _, value in run)) for run in runs]
