"""`calibration=mse`: the range with the least mean squared quantization error."""

import numpy as np
import torch

from quantmill.numerics import Policy, scale_from_range
from quantmill.settings.methods import OBSERVERS
from quantmill.stages.calibration.histogram import Histogram, Range

# Shares of the full range to try, from 1 down to 1/64, closest together near 1.
CLIP_RATIOS = 2 ** (-6 * torch.linspace(0, 1, 48, dtype=torch.float64) ** 2)


@OBSERVERS.register("mse", order=30, clips_weights=True)
def mse(histogram: Histogram, policy: Policy) -> Range:
    """Search for the least squared error: both ends together, then each end alone."""
    intervals = histogram.intervals()
    lows, highs = CLIP_RATIOS * histogram.low, CLIP_RATIOS * histogram.high

    def best(low: torch.Tensor, high: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        low, high = torch.broadcast_tensors(low, high)
        index = squared_errors(*intervals, *scale_from_range(low, high, policy), policy).argmin()
        return low[index], high[index]

    low, high = best(lows, highs)
    if not policy.symmetric and histogram.low < 0 < histogram.high:
        low, high = best(lows, high)
        low, high = best(low, highs)
    return float(low), float(high)


def squared_errors(
    left: torch.Tensor,
    right: torch.Tensor,
    counts: torch.Tensor,
    scales: torch.Tensor,
    zero_points: torch.Tensor,
    policy: Policy,
) -> torch.Tensor:
    """Return each candidate's total error, exact if the values are spread evenly within each bin."""
    starts, ends, masses = left.numpy(), right.numpy(), counts.numpy()
    step, zero = (side.numpy().astype(np.float64)[:, None] for side in (scales, zero_points))

    def quantize(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        steps = values / step
        quantized = np.rint(steps)
        np.maximum(np.minimum(quantized, policy.qmax - zero, out=quantized), policy.qmin - zero, out=quantized)
        return quantized, np.subtract(steps, quantized, out=steps)

    is_wide = ends > starts
    edges, falls = _falls_in_density(starts[is_wide], ends[is_wide], masses[is_wide])
    quantized, errors = quantize(edges)
    # Up to an edge, the squared error's integral is quantized / 12 + error**3 / 3: each whole step adds 1/12.
    spread = np.einsum("ce,e->c", quantized, falls) / 12 + np.einsum("ce,ce,e->c", errors * errors, errors, falls) / 3
    at_points = (quantize(starts[~is_wide])[1] ** 2 * masses[~is_wide]).sum(1)
    return torch.from_numpy((spread * step[:, 0] + at_points) * step[:, 0] ** 2)


def _falls_in_density(starts: np.ndarray, ends: np.ndarray, masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges of sorted bins, and the fall at each. Neighbours share an edge, which halves the work."""
    densities = masses / (ends - starts)
    is_shared = starts[1:] == ends[:-1]
    at_ends, is_own = densities.copy(), np.ones(len(starts), bool)
    at_ends[:-1] -= densities[1:] * is_shared
    is_own[1:] = ~is_shared
    return np.concatenate([ends, starts[is_own]]), np.concatenate([at_ends, -densities[is_own]])
