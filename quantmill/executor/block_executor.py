"""The executor of one block: it keeps the block's weights for all batches, and they go when it does."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from quantmill.executor.parameters import Parameters
from quantmill.executor.runner import Compute
from quantmill.executor.torch_executor import TorchExecutor
from quantmill.graph.editor import is_op, only_consumer
from quantmill.quantization import Plan, TensorQuantizationConfig

_NEW_TENSOR_OPS = "Conv", "ConvTranspose", "Gemm", "MatMul", "Add"  # Their results are never views.


class BlockExecutor(TorchExecutor):
    """For inference only, with a plan that does not change meanwhile."""

    def __init__(self, plan: Plan, device: torch.device | str) -> None:
        super().__init__(plan, device)
        self._quantized_weights: dict[tuple[ir.Value, TensorQuantizationConfig], Any] = {}

    def release(self) -> None:
        """Drop the weights now. An executor is cyclic, and a collection of all garbage takes longer than a block."""
        self._parameters.clear()
        self._quantized_weights.clear()

    def _make_parameters(self) -> Parameters:
        return Parameters(self.device, keeps=True)

    def _quantized_input(self, value: ir.Value | None, tensor: Any, config: TensorQuantizationConfig) -> Any:
        if value is None or not value.is_initializer():
            return super()._quantized_input(value, tensor, config)
        if (value, config) not in self._quantized_weights:
            self._quantized_weights[value, config] = super()._quantized_input(value, tensor, config)
        return self._quantized_weights[value, config]


def in_place(node: ir.Node, compute: Compute, fed: Collection[str]) -> Compute:
    """Let a Relu or an Add overwrite an input that nothing else reads. A new tensor costs more than the op does."""
    if is_op(node, "Relu", "Add"):
        for index, value in enumerate(node.inputs):
            if value is None or value.name in fed or value.graph is not node.graph:
                continue
            if only_consumer(value) is node and is_op(value.producer(), *_NEW_TENSOR_OPS):
                return partial(_overwrite, index, compute)
    return compute


def _overwrite(index: int, compute: Compute, inputs: Sequence[Any]) -> Sequence[Any]:
    target, other = inputs[index], inputs[index - 1]
    if not target.is_floating_point() or target.shape[target.ndim - other.ndim :] != other.shape:
        return compute(inputs)
    if len(inputs) == 1:
        return [target.relu_()]
    return [target.add_(other)] if other.device == target.device else compute(inputs)
