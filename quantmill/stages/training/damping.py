"""Damps the gradient between blocks. From far away it is mostly quantization noise, which few steps cannot average."""

from typing import Any

import torch
from torch import Tensor

_SHARE_PASSED = 0.6


def damped_fork(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the same values twice: for the block's own loss, and for the later blocks."""
    return _Fork.apply(tensor)


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> tuple[Tensor, Tensor]:
        return tensor.view_as(tensor), tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return gradients[0].add(gradients[1], alpha=_SHARE_PASSED)
