"""Reads SHAPE operands as Python numbers. On an accelerator each read waits for the device."""

from typing import TypeGuard

from torch import Tensor


def integers(tensor: Tensor) -> list[int]:
    return tensor.reshape(-1).tolist()


def is_given(tensor: Tensor | None) -> TypeGuard[Tensor]:
    """Exporters leave an operand out by passing an empty tensor, too."""
    return tensor is not None and tensor.numel() > 0


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether taking a Python number from it would neither wait for a device nor lose a gradient."""
    return tensor.is_cpu and tensor.numel() == 1 and not tensor.requires_grad
