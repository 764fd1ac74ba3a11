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
    starts, ends, masses = left.numpy(), right.numpy(), counts.numpy()
    step, zero = (side.numpy().astype(np.float64)[:, None] for side in (scales, offsets))

    def codes_and_errors(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        steps = values / step
        codes = np.rint(steps)
        np.maximum(np.minimum(codes, policy.qmax - zero, out=codes), policy.qmin - zero, out=codes)
        return codes, np.subtract(steps, codes, out=steps)

    is_wide = ends > starts
    edges, falls = _falls_in_density(starts[is_wide], ends[is_wide], masses[is_wide])
    codes, errors = codes_and_errors(edges)
    # Up to an edge, the squared error's integral is code / 12 + error**3 / 3: each whole step adds 1/12.
    spread = np.einsum("ce,e->c", codes, falls) / 12 + np.einsum("ce,ce,e->c", errors * errors, errors, falls) / 3
    at_points = (codes_and_errors(starts[~is_wide])[1] ** 2 * masses[~is_wide]).sum(1)
    return torch.from_numpy((spread * step[:, 0] + at_points) * step[:, 0] ** 2)


def _falls_in_density(starts: np.ndarray, ends: np.ndarray, masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges of sorted bins, and the fall at each. Neighbours share an edge, which halves the work."""
    densities = masses / (ends - starts)
    is_shared = starts[1:] == ends[:-1]
    at_ends, is_own = densities.copy(), np.ones(len(starts), bool)
    at_ends[:-1] -= densities[1:] * is_shared
    is_own[1:] = ~is_shared
    return np.concatenate([ends, starts[is_own]]), np.concatenate([at_ends, -densities[is_own]])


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
    # With fewer cells than levels nothing seems to be rounded, however much is clipped.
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
