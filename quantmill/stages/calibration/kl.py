"""`calibration=kl`: entropy calibration, which clips where the Kullback-Leibler divergence is least."""

import numpy as np
import torch

from quantmill.numerics import Policy
from quantmill.settings.methods import OBSERVERS
from quantmill.stages.calibration.histogram import Histogram, Range
from quantmill.stages.calibration.mse import CLIP_RATIOS

_CELLS = 2048


@OBSERVERS.register("kl", order=40)
def kl(histogram: Histogram, policy: Policy) -> Range:
    low, high = min(histogram.low, 0), max(histogram.high, 0)
    clips = max(-low, high) * CLIP_RATIOS[:, None]
    lows, highs = (-clips).clamp(min=low), clips.clamp(max=high)
    best = int(divergences(histogram, lows, highs, policy.qmax - policy.qmin + 1).argmin())
    return float(lows[best]), float(highs[best])


def divergences(histogram: Histogram, lows: torch.Tensor, highs: torch.Tensor, levels: int) -> torch.Tensor:
    """Compare, on even cells, the clipped values with the unclipped ones spread evenly over their level's cells."""
    left, right, counts = (part.numpy() for part in histogram.intervals())
    # Zeros are exact at every scale, and a Relu makes so many that they would decide the matter.
    counts = counts * (np.maximum(-left, right) >= np.finfo(np.float32).tiny)
    edges = np.linspace(min(histogram.low, 0), max(histogram.high, 0), _CELLS + 1)
    below = counts.cumsum()
    knots = np.stack([left, right], 1).ravel(), np.stack([below - counts, below], 1).ravel()
    mass = np.diff(np.interp(edges[1:-1], *knots), prepend=0, append=below[-1]).clip(min=0)

    starts = np.searchsorted(edges, lows.numpy()).clip(max=_CELLS - 1)
    ends = np.searchsorted(edges, highs.numpy()).clip(starts + 1, _CELLS)
    levels = min(levels, _CELLS)
    # With fewer cells than levels nothing seems to be quantized, however much is clipped.
    is_wide = (ends - starts >= levels)[:, 0]
    found = np.full(len(starts), np.inf)
    found[is_wide] = _divergences(mass, starts[is_wide], ends[is_wide], levels)
    return torch.from_numpy(found)


def _divergences(mass: np.ndarray, starts: np.ndarray, ends: np.ndarray, levels: int) -> np.ndarray:
    """A level's cells all get the same share, so running sums spare each candidate a pass over the cells."""
    bounds = starts + (np.arange(levels + 1) * (ends - starts) + levels - 1) // levels
    parts = mass, mass > 0, _x_log_x(mass)
    masses, used, entropies = (np.concatenate([[0], np.cumsum(part)]) for part in parts)
    unclipped, cells = np.diff(masses[bounds]), np.diff(used[bounds])
    entropy = (entropies[ends] - entropies[starts])[:, 0]
    clipped = unclipped.copy()
    for level, cell, beyond in ((0, starts, masses[starts]), (-1, ends - 1, masses[-1] - masses[ends])):
        own, beyond = mass[cell[:, 0]], beyond[:, 0]  # What is clipped lands in the outermost cells.
        clipped[:, level] += beyond
        cells[:, level] += (own == 0) & (beyond > 0)
        entropy += _x_log_x(own + beyond) - _x_log_x(own)
    shares = unclipped / cells.clip(min=1) / unclipped.sum(1, keepdims=True).clip(min=1)
    total = max(masses[-1], 1)
    return (entropy - (clipped * np.log(total * shares.clip(min=1e-12))).sum(1)) / total


def _x_log_x(values: np.ndarray) -> np.ndarray:
    return values * np.log(np.where(values > 0, values, 1))
