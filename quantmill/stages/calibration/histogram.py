"""A signed histogram whose bins are the top 16 bits of a float32.

The bins are the same for every tensor, so the counts do not depend on batch size or order, and histograms add
exactly. A bin is at most 1/128 as wide as its values are large, so outliers cost the other values no resolution.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from itertools import repeat

import numpy as np
import torch

from quantmill.numerics import Policy

Range = tuple[float, float]
Observer = Callable[["Histogram", Policy], Range]

_BINS = 1 << 16
_SIGN = 1 << 15
_FEW = 4096  # Sorting so many values is quicker than going through every bin.
_CHUNK = 1 << 19  # The keys of so many values stay in the cache, and need no fresh pages.
_EXPONENT = 0x7F80  # All set in infinities and NaNs.


def _no_bins() -> torch.Tensor:
    return torch.zeros(0, dtype=torch.int64)


@dataclass
class Histogram:
    bins: torch.Tensor = field(default_factory=_no_bins)  # Only those that hold something.
    counts: torch.Tensor = field(default_factory=_no_bins)
    low: float = math.inf
    high: float = -math.inf
    non_finite: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor, weights: torch.Tensor | None = None) -> "Histogram":
        """With `weights`, an element counts as its weight."""
        values = _flat(tensor.detach().float(), tensor)
        bins, counts = _counted(values, None if weights is None else _flat(weights, tensor))
        kept = (bins & _EXPONENT != _EXPONENT) & (counts != 0)
        found = cls.of_extremes(values)
        found.bins, found.counts = torch.from_numpy(bins[kept].astype(np.int64)), torch.from_numpy(counts[kept])
        return found

    @classmethod
    def of_extremes(cls, tensor: torch.Tensor) -> "Histogram":
        low, high = map(float, _flat(tensor, tensor).aminmax())
        if math.isfinite(high - low):
            return cls(low=low, high=high)
        finite = tensor[tensor.isfinite()]
        low, high = map(float, finite.aminmax()) if len(finite) else (cls.low, cls.high)
        return cls(low=low, high=high, non_finite=tensor.numel() - len(finite))

    def __add__(self, other: "Histogram") -> "Histogram":
        low, high, non_finite = min(self.low, other.low), max(self.high, other.high), self.non_finite + other.non_finite
        if not len(other.bins):
            return Histogram(self.bins, self.counts, low, high, non_finite)
        keys = np.concatenate([self.bins.numpy(), other.bins.numpy()])
        bins, counts = _summed(keys, torch.cat([self.counts, other.counts]).numpy())
        return Histogram(torch.from_numpy(bins), torch.from_numpy(counts), low, high, non_finite)

    def intervals(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the left edges, right edges and counts of the bins, in rising order, as float64."""
        bins = self.bins.numpy()
        order = np.argsort(np.where(bins >= _SIGN, _SIGN - 1 - bins, bins), kind="stable")
        keys = bins[order].astype(np.uint32)
        inner, outer = ((key << 16).view(np.float32).astype(np.float64) for key in (keys, keys + 1))
        left, right = (edge(inner, outer).clip(self.low, self.high) for edge in (np.minimum, np.maximum))
        counts = self.counts.numpy()[order].astype(np.float64)
        return torch.from_numpy(left), torch.from_numpy(right), torch.from_numpy(counts)

    def quantiles(self, *shares: float) -> list[float]:
        """Return the value under which each share (0 to 1) of the elements lies, interpolated within its bin."""
        if not all(0 <= share <= 1 for share in shares):
            raise ValueError(f"A quantile is a share from 0 to 1, such as 0.999, and not {max(shares, key=abs)}.")
        left, right, counts = self.intervals()
        below = counts.cumsum(0)
        ranks = torch.tensor(shares, dtype=torch.float64) * below[-1]
        index = torch.searchsorted(below, ranks).clamp(max=len(below) - 1)
        return torch.lerp(right[index], left[index], (below[index] - ranks) / counts[index]).tolist()


def _flat(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Flatten in the order in which `like` lies in memory, which saves a copy."""
    if like.is_contiguous():
        return tensor.flatten()
    return tensor.permute(sorted(range(like.ndim), key=like.stride, reverse=True)).flatten()


def _counted(values: torch.Tensor, weights: torch.Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """Return bins in rising order, and their counts."""
    if len(values) <= _FEW:
        keys = values.numpy(force=True).view(np.uint32) >> 16
        return _summed(keys, np.ones(len(keys), np.int64) if weights is None else weights.numpy(force=True))
    # An accelerator gains nothing from chunks, and waits at each.
    size = _CHUNK if values.is_cpu else len(values)
    chunks = values.view(torch.int32).split(size)
    counted = (
        torch.bincount((chunk >> 16).bitwise_and_(_BINS - 1), shares, _BINS)
        for chunk, shares in zip(chunks, repeat(None) if weights is None else weights.split(size), strict=False)
    )
    dense = reduce(torch.Tensor.add_, counted).numpy(force=True)
    bins = np.flatnonzero(dense != 0)
    return bins, dense[bins]


def _summed(keys: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each key once, in rising order, with the sum of its counts."""
    order = np.argsort(keys.astype(np.uint16), kind="stable")  # A radix sort, at this width.
    keys = keys[order]
    (starts,) = np.concatenate([[True], keys[1:] != keys[:-1]]).nonzero()
    return keys[starts], np.add.reduceat(counts[order], starts)
