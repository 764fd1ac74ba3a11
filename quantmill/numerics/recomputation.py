"""Trades a cheap pass for memory: rounded tensors are made again on the way back, and not kept."""

from contextlib import AbstractContextManager
from typing import Any

import torch


def recomputing_in_backward() -> AbstractContextManager:
    """Within this, an op that would save a rounded tensor saves the rounding's node, which holds its inputs anyway."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: torch.Tensor) -> Any:
    return tensor.grad_fn if hasattr(tensor.grad_fn, "redo") else tensor.detach()


def _unpack(kept: Any) -> torch.Tensor:
    return kept if isinstance(kept, torch.Tensor) else kept.redo(*kept.saved_tensors, kept.policy)
