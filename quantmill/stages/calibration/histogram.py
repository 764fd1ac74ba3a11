"""A signed histogram whose bins are the top 16 bits of a float32.

The bins are the same for every tensor, so the counts do not depend on batch size or order, and histograms add
exactly. A bin is at most 1/128 as wide as its values are large, so outliers cost the other values no resolution.
"""

import dataclasses
import math
from dataclasses import dataclass, field

import numpy as np
import torch

_BINS = 1 << 16
_SIGN = 1 << 15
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
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)  # As in memory, which saves a copy.
        values = tensor.detach().float().permute(order).flatten()
        weights = None if weights is None else weights.permute(order).flatten()
        keys = (values.view(torch.int32) >> 16).bitwise_and_(_BINS - 1)
        dense = torch.bincount(keys, weights, _BINS).cpu()
        bins = torch.from_numpy(np.flatnonzero(dense.numpy() != 0))
        bins = bins[bins & _EXPONENT != _EXPONENT]
        return dataclasses.replace(cls.of_extremes(values), bins=bins, counts=dense[bins])

    @classmethod
    def of_extremes(cls, tensor: torch.Tensor) -> "Histogram":
        low, high = float(tensor.amin()), float(tensor.amax())
        if math.isfinite(high - low):
            return cls(low=low, high=high)
        finite = tensor[tensor.isfinite()]
        low, high = map(float, finite.aminmax()) if len(finite) else (cls.low, cls.high)
        return cls(low=low, high=high, non_finite=tensor.numel() - len(finite))

    def __add__(self, other: "Histogram") -> "Histogram":
        keys = torch.cat([self.bins, other.bins]).numpy()
        order = np.argsort(keys.astype(np.uint16), kind="stable")  # A radix sort, at this width.
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        sums = np.add.reduceat(torch.cat([self.counts, other.counts]).numpy()[order], starts)
        bins, counts = torch.from_numpy(keys[order][starts]), torch.from_numpy(sums)
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Histogram(bins, counts, low, high, self.non_finite + other.non_finite)

    def intervals(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the left edges, right edges and counts of the bins, in rising order, as float64."""
        magnitude = self.bins & (_SIGN - 1)
        inner, outer = ((key << 16).int().view(torch.float32).double() for key in (magnitude, magnitude + 1))
        negative = self.bins >= _SIGN
        left, right = torch.where(negative, -outer, inner), torch.where(negative, -inner, outer)
        order = left.argsort()
        left, right = (edge[order].clamp(self.low, self.high) for edge in (left, right))
        return left, right, self.counts[order].double()
