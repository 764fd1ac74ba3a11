"""The error to expect from clipping a tensor in new samples, whose peaks may exceed all that calibration saw.

A sample with the peak m, clipped at t, adds m^2 c(t / m) to the outputs' error. Held-out samples give the curve c, with
the errors of neighbouring values adding up as they really do. The largest peaks of calibration give the tail of m.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from quantmill.data import Batch
from quantmill.stages.calibration.peaks import Peaks, by_sample

_RATIOS = np.array([0.5, 0.6, 0.7, 0.8, 0.9, 1.0], np.float32)
_MAX_SPREAD = 0.3  # Of the logarithms of the peaks. From 0.5 on, a Pareto tail has no variance.
_QUANTILES = np.arange(0.05, 9, 0.1)  # Of the exponential distribution.


@dataclass
class Clipping:
    """Sums over held-out samples, for the high end and the low end."""

    coherent: np.ndarray = field(default_factory=lambda: np.zeros((2, len(_RATIOS))))
    independent: np.ndarray = field(default_factory=lambda: np.zeros((2, len(_RATIOS))))
    squared_peaks: np.ndarray = field(default_factory=lambda: np.zeros(2))
    count: int = 0

    def add(self, tensor: torch.Tensor, gradient: torch.Tensor, batch: Batch, axis: int) -> None:
        samples, gradients = (by_sample(item, batch, axis).flatten(1).numpy(force=True) for item in (tensor, gradient))
        self.count += len(samples)
        for values, slopes in zip(samples, gradients, strict=True):
            for side, peak in enumerate((values.max(), values.min())):
                if 0 < (-peak if side else peak) < math.inf:
                    near = np.flatnonzero(values < _RATIOS[0] * peak if side else values > _RATIOS[0] * peak)
                    effects = (values[near] / peak - _RATIOS[:, None]).clip(min=0) * (slopes[near] * float(peak))
                    self.coherent[side] += effects.sum(1, np.float64) ** 2
                    self.independent[side] += np.square(effects, dtype=np.float64).sum(1)
                    self.squared_peaks[side] += float(peak) ** 2


class Tail:
    def __init__(self, peaks: Peaks, clipping: Clipping, bounds: tuple[float, float]) -> None:
        """`bounds` are those that the tensor cannot exceed."""
        seen = peaks.pooled().values[:, :, 0].double().numpy()
        self._sides = []
        for side, bound in enumerate((bounds[1], -bounds[0])):
            sizes, shares = _extrapolated(seen[side][seen[side] > 0])
            curve = np.maximum(clipping.coherent[side], clipping.independent[side])
            weights = shares * clipping.count / peaks.count / (clipping.squared_peaks[side] or 1)
            self._sides.append((sizes.clip(max=max(bound, seen[side, 0])), weights, curve))

    def errors(self, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        """Return each range's error, scaled to as many samples as were held out."""
        total = np.zeros(len(highs))
        for (sizes, weights, curve), ends in zip(self._sides, (highs, -lows), strict=True):
            ratios = ends[:, None] / sizes
            # The root of the curve is nearly linear, which also carries it on to deeper clips.
            roots = np.interp(ratios, [0, *_RATIOS], np.sqrt([4 * curve[0], *curve]))
            total += (roots * sizes) ** 2 @ weights
        return total


def _extrapolated(peaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return peaks and how many samples each stands for: half as seen, and half from a Pareto fit (Hill 1975)."""
    if len(peaks) < 2 or peaks[0] == peaks[1]:  # Equal peaks show a bound.
        return peaks, np.ones(len(peaks))
    spread = min(float(np.log(peaks[:-1] / peaks[-1]).mean()), _MAX_SPREAD)
    shares = np.exp(-_QUANTILES)
    sizes = np.concatenate([peaks, peaks[-1] * np.exp(spread * _QUANTILES)])
    return sizes, np.concatenate([np.ones(len(peaks)), len(peaks) * shares / shares.sum()]) / 2
