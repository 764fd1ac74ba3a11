"""Loads a model's constants for an executor."""

from typing import Any

import onnx_ir as ir
import torch

from quantmill import ops


class Parameters:
    """A model's constants as torch tensors, each on the device that its consumers need."""

    def __init__(self, device: torch.device, keeps: bool) -> None:
        self._device, self._keeps = device, keeps
        self._kept: dict[ir.Value, Any] = {}

    def __call__(self, value: ir.Value) -> Any:
        if value in self._kept:
            return self._kept[value]
        tensor = self._placed(value, ops.to_torch(value.const_value))
        if self._keeps:
            self._kept[value] = tensor
        return tensor

    def clear(self) -> None:
        self._kept.clear()

    def _placed(self, value: ir.Value, tensor: Any) -> Any:
        # Integers are mostly sizes and axes, which ops read on the host.
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            return tensor
        if any(ops.roles_of(node)[index] is ops.Role.SHAPE for node, index in value.uses()):
            return tensor
        layout = torch.channels_last if tensor.ndim == 4 else torch.preserve_format
        return tensor.to(self._device, memory_format=layout)
