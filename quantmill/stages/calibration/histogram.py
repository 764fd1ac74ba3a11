"""A signed histogram whose bins are the top 16 bits of a float32.

The bins are the same for every tensor, so the counts do not depend on batch size or order, and histograms add
exactly. A bin is at most 1/128 as wide as its values are large, so outliers cost the other values no resolution.
"""

import math
from dataclasses import dataclass, field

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
    def of(cls, tensor: torch.Tensor) -> "Histogram":
        values = tensor.detach().float().flatten()
        keys = (values.view(torch.int32) >> 16).bitwise_and_(_BINS - 1)
        dense = torch.bincount(keys, minlength=_BINS).cpu()
        bins = dense.nonzero().flatten()
        bins = bins[bins & _EXPONENT != _EXPONENT]
        non_finite = values.numel() - int(dense[bins].sum())
        if len(bins) == 0:
            return cls(non_finite=non_finite)
        low, high = (values[values.isfinite()] if non_finite else values).aminmax()
        return cls(bins, dense[bins], float(low), float(high), non_finite)

    def __add__(self, other: "Histogram") -> "Histogram":
        dense = torch.zeros(_BINS, dtype=torch.int64)
        dense[self.bins] = self.counts
        dense[other.bins] += other.counts
        bins = dense.nonzero().flatten()
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Histogram(bins, dense[bins], low, high, self.non_finite + other.non_finite)

    def intervals(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the left edges, right edges and counts of the bins, in rising order, as float64."""
        magnitude = self.bins & (_SIGN - 1)
        inner, outer = ((key << 16).int().view(torch.float32).double() for key in (magnitude, magnitude + 1))
        negative = self.bins >= _SIGN
        left, right = torch.where(negative, -outer, inner), torch.where(negative, -inner, outer)
        order = left.argsort()
        left, right = (edge[order].clamp(self.low, self.high) for edge in (left, right))
        return left, right, self.counts[order].double()
