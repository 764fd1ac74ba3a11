"""Observers: each turns a histogram into the range that a scale should cover."""

from collections.abc import Callable

import torch

from quantmill.numerics import Policy, scale_from_range
from quantmill.settings import CalibrationSettings
from quantmill.stages.calibration.histogram import Histogram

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
        index = _squared_errors(*intervals, *scale_from_range(low, high, policy), policy).argmin()
        return low[index], high[index]

    low, high = best(lows, highs)
    if not policy.symmetric and histogram.low < 0 < histogram.high:
        low, high = best(lows, high)
        low, high = best(low, highs)
    return float(low), float(high)


def _squared_errors(
    left: torch.Tensor,
    right: torch.Tensor,
    counts: torch.Tensor,
    scales: torch.Tensor,
    offsets: torch.Tensor,
    policy: Policy,
) -> torch.Tensor:
    """Return each candidate's total error, exact if the values are spread evenly within each bin."""
    scales, offsets = scales.double()[:, None], offsets.double()[:, None]

    def error_and_integral(edge: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        steps = edge / scales
        code = steps.clamp(policy.qmin - offsets, policy.qmax - offsets).round()
        error = steps - code
        return error, code / 12 + error**3 / 3  # Each whole step adds 1/12.

    (error, start), (_, end) = error_and_integral(left), error_and_integral(right)
    mean = torch.where(right > left, (end - start) * scales / (right - left), error**2)
    return (mean * scales**2) @ counts


OBSERVERS: dict[str, Observer] = {"minmax": minmax, "percentile": percentile, "mse": mse}
