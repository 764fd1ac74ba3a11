"""Weights of any shape and granularity as rows of one matrix. Each row has one scale."""

import dataclasses
import math

import torch
from torch import Tensor
from torch.nn import functional

from quantmill.numerics import PairLimit, Policy, along

_ROW_LENGTH = 32


def row_policy(policy: Policy) -> tuple[Policy, int]:
    """Return the policy and the length of a weight's rows. Weights that agree in both can share a matrix."""
    pairs = policy.pairs and PairLimit(policy.pairs.limit, (1,))
    length = math.gcd(policy.block_size or 0, _ROW_LENGTH)
    return dataclasses.replace(policy, axis=0, block_size=None, pairs=pairs), length


class RowLayout:
    """Each output channel, or each line of blocks, fills whole rows. Zeros pad the last."""

    def __init__(self, shape: torch.Size, policy: Policy) -> None:
        if policy.block_size is not None:
            inner = [policy.axis or 0]
        elif policy.pairs is not None:
            inner = list(policy.pairs.axes)
        else:  # Channels last, as Conv wants its weight.
            inner = [axis for axis in (0, *range(2, len(shape)), 1)[: len(shape)] if axis != policy.axis]
        self._order = [*(axis for axis in range(len(shape)) if axis not in inner), *inner]
        self._shape, self._policy, self._row_length = shape, policy, row_policy(policy)[1]
        self._length = math.prod(shape[axis] for axis in inner)
        self._padding = -self._length % self._row_length
        self.rows = shape.numel() // self._length * (self._length + self._padding) // self._row_length

    def to_rows(self, weight: Tensor) -> Tensor:
        return functional.pad(self._lines(weight), (0, self._padding)).reshape(self.rows, self._row_length)

    def from_rows(self, rows: Tensor) -> Tensor:
        """Return a view."""
        lines = rows.view(-1, self._length + self._padding)
        moved = (lines[:, : self._length] if self._padding else lines).view([self._shape[a] for a in self._order])
        return moved.movedim(tuple(range(moved.ndim)), tuple(self._order))

    def scale_indices(self, scale_shape: torch.Size) -> Tensor:
        """Return where each row's scale is among the weight's flattened scales."""
        places = torch.arange(scale_shape.numel(), dtype=torch.int32).view(scale_shape)
        spread = along(places, torch.empty(()).expand(self._shape), self._policy).expand(self._shape)
        return self._lines(spread)[:, :: self._row_length].flatten().long()

    def _lines(self, tensor: Tensor) -> Tensor:
        return tensor.permute(self._order).reshape(-1, self._length)
