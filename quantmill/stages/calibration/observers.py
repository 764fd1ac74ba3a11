"""Observers: each turns a histogram into the range that a scale should cover."""

from collections.abc import Callable

import torch

from quantmill.numerics import Policy, scale_from_range
from quantmill.settings import CalibrationSettings
from quantmill.stages.calibration.histogram import Histogram
from quantmill.stages.calibration.losses import divergences, squared_errors

Range = tuple[float, float]
Observer = Callable[[Histogram, Policy, CalibrationSettings], Range]

# Shares of the full range to try, from 1 down to 1/64, closest together near 1.
_SHRINKAGES = 2 ** (-6 * torch.linspace(0, 1, 48, dtype=torch.float64) ** 2)


def minmax(histogram: Histogram, policy: Policy, settings: CalibrationSettings) -> Range:
    return histogram.low, histogram.high


def percentile(histogram: Histogram, policy: Policy, settings: CalibrationSettings) -> Range:
    """Cut the same share of the values off each end."""
    left, right, counts = histogram.intervals()
    below = counts.cumsum(0)
    share = settings.percentile / 100
    ranks = torch.tensor([1 - share, share], dtype=torch.float64) * below[-1]
    index = torch.searchsorted(below, ranks).clamp(max=len(below) - 1)
    low, high = torch.lerp(right[index], left[index], (below[index] - ranks) / counts[index]).tolist()
    # A sparse tensor can be zero at both ranks, and a range of nothing would erase it.
    is_empty = max(-low, high) < torch.finfo(torch.float32).tiny
    return (histogram.low, histogram.high) if is_empty else (low, high)


def mse(histogram: Histogram, policy: Policy, settings: CalibrationSettings) -> Range:
    """Search for the least squared error: both ends together, then each end alone."""
    intervals = histogram.intervals()
    lows, highs = _SHRINKAGES * histogram.low, _SHRINKAGES * histogram.high

    def best(low: torch.Tensor, high: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        low, high = torch.broadcast_tensors(low, high)
        index = squared_errors(*intervals, *scale_from_range(low, high, policy), policy).argmin()
        return low[index], high[index]

    low, high = best(lows, highs)
    if not policy.symmetric and histogram.low < 0 < histogram.high:
        low, high = best(lows, high)
        low, high = best(low, highs)
    return float(low), float(high)


def kl(histogram: Histogram, policy: Policy, settings: CalibrationSettings) -> Range:
    """Search for the clip at which rounding changes the distribution least, by Kullback-Leibler divergence."""
    low, high = min(histogram.low, 0), max(histogram.high, 0)
    clips = max(-low, high) * _SHRINKAGES[:, None]
    lows, highs = (-clips).clamp(min=low), clips.clamp(max=high)
    best = int(divergences(histogram, lows, highs, policy.qmax - policy.qmin + 1).argmin())
    return float(lows[best]), float(highs[best])


OBSERVERS: dict[str, Observer] = {"minmax": minmax, "percentile": percentile, "mse": mse, "kl": kl}
