"""An executor for gradients of activations, whose backward pass loads each weight again instead of holding them all."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from quantmill.executor.parameters import Parameters
from quantmill.executor.runner import Interceptor
from quantmill.executor.torch_executor import TorchExecutor


class GradientExecutor(TorchExecutor):
    def run_through(
        self, around: Interceptor, feed: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, Any]:
        if not isinstance(self._parameters, _Reloaded):
            return super().run_through(around, feed, outputs)
        with torch.autograd.graph.saved_tensors_hooks(self._parameters.pack, self._parameters.unpack):
            return super().run_through(around, feed, outputs)

    def _make_parameters(self) -> Parameters:
        return super()._make_parameters() if self.plan.model.is_small else _Reloaded(self.device)


class _View(NamedTuple):
    value: ir.Value
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Reloaded(Parameters):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device, keeps=False)
        self._values = WeakTensorKeyDictionary()

    def __call__(self, value: ir.Value) -> Any:
        if isinstance(tensor := super().__call__(value), torch.Tensor):
            self._values[_base(tensor)] = value
        return tensor

    def pack(self, tensor: torch.Tensor) -> torch.Tensor | _View:
        if (value := self._values.get(_base(tensor))) is None:
            return tensor.detach()
        return _View(value, tensor.size(), tensor.stride(), int(tensor.storage_offset()))

    def unpack(self, saved: torch.Tensor | _View) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved
        return _base(super().__call__(saved.value)).as_strided(saved.size, saved.stride, saved.offset)


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base
