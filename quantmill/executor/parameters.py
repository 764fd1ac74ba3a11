"""A model's constants as torch tensors, each where its readers want it."""

from typing import Any

import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.graph import PreparedModel


class Parameters:
    def __init__(self, model: PreparedModel, device: torch.device) -> None:
        self._device = device
        # On the CPU, a large model's weights are mapped from their file for one op at a time.
        self._keeps = device.type != "cpu" or not model.is_large
        self._kept: dict[ir.Value, Any] = {}

    def __call__(self, value: ir.Value) -> Any:
        if value in self._kept:
            return self._kept[value]
        tensor = self._placed(value, ops.to_torch(value.const_value))
        if self._keeps:
            self._kept[value] = tensor
        return tensor

    def _placed(self, value: ir.Value, tensor: Any) -> Any:
        # Integers are mostly sizes and axes, which ops read on the host.
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            return tensor
        if any(ops.roles_of(node)[index] is ops.Role.SHAPE for node, index in value.uses()):
            return tensor
        layout = torch.channels_last if tensor.ndim == 4 else torch.preserve_format
        return tensor.to(self._device, memory_format=layout)
