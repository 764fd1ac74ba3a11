"""What each of several candidate ranges would cost the values in a histogram."""

import numpy as np
import torch

from quantmill.numerics import Policy
from quantmill.stages.calibration.histogram import Histogram

_CELLS = 2048


def squared_errors(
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


def divergences(histogram: Histogram, lows: torch.Tensor, highs: torch.Tensor, levels: int) -> torch.Tensor:
    """Compare, on even cells, the clipped values with the unclipped ones spread evenly over their level's cells."""
    left, right, counts = histogram.intervals()
    # Zeros are exact at every scale, and a Relu makes so many that they would decide the matter.
    counts = counts * (torch.maximum(-left, right) >= torch.finfo(torch.float32).tiny)
    edges = torch.linspace(min(histogram.low, 0), max(histogram.high, 0), _CELLS + 1, dtype=torch.float64)
    below = counts.cumsum(0)
    knots = torch.stack([left, right], 1).flatten(), torch.stack([below - counts, below], 1).flatten()
    cumulative = np.interp(edges[1:-1], *knots)
    mass = torch.from_numpy(np.diff(cumulative, prepend=0, append=float(below[-1])))

    cells = torch.arange(_CELLS)
    starts = torch.searchsorted(edges, lows).clamp(max=_CELLS - 1)
    ends = torch.maximum((torch.searchsorted(edges, highs) - 1).clamp(max=_CELLS - 1), starts)
    kept = cells.clamp(starts, ends)
    clipped = torch.zeros(kept.shape, dtype=mass.dtype).scatter_add_(1, kept, mass.expand(kept.shape))
    level = (kept - starts) * min(levels, _CELLS) // (ends - starts + 1)

    def by_level(values: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(values).scatter_add_(1, level, values).gather(1, level)

    used = (clipped > 0).double()
    rounded = by_level(mass * (kept == cells)) / by_level(used).clamp(min=1) * used
    p, q = (side / side.sum(1, keepdim=True).clamp(min=1) for side in (clipped, rounded))
    divergence = torch.xlogy(p, p / q.clamp(min=1e-12)).sum(1)
    # With fewer cells than levels nothing seems to be rounded, however much is clipped.
    return divergence.masked_fill((ends - starts + 1)[:, 0] < min(levels, _CELLS), torch.inf)
