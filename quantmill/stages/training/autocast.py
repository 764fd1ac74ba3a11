"""Mixed-precision training: runs the layers in bfloat16, and whatever is sensitive in float32."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from quantmill.executor import TorchExecutor
from quantmill.executor.runner import Compute
from quantmill.graph.analysis.operands import weight_indices

_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# These lose nothing by taking a layer's result as it comes. Any other op gets float32.
_TOLERANT = {"Add", "Flatten", "MaxPool", "Relu", "Reshape", "Shape", "Transpose"}


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # These are private in torch. Without them training runs in float32, which is only slower.
    probes = (getattr(torch.cpu, name, None) for name in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"))
    return device.type == "cpu" and any(probe() for probe in probes if probe)


class Autocast:
    """Casts node by node. Torch's own would also downcast the products that compute coordinates and positions."""

    def __init__(self, executor: TorchExecutor, wanted: bool) -> None:
        self._executor, self._enabled = executor, wanted and has_bfloat16(executor.device)
        graph = executor.plan.model.ir.graph
        self._layers = {node for node in graph if node.op_type in _PRODUCTS and weight_indices(node)}

    def student(self, feed: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
        def interceptor(node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
            return self._executor.compute_quantized(node, inputs, partial(self._cast, node, compute=compute))

        return self._executor.run_through(interceptor, feed, names)

    @torch.no_grad()
    def teacher(self, feed: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
        return self._executor.run_through(self._cast, feed, names)

    def _cast(self, node: ir.Node, inputs: Sequence[Any], compute: Compute) -> Sequence[Any]:
        if not self._enabled or node.op_type in _TOLERANT:
            return compute(inputs)
        old, new = (torch.float32, torch.bfloat16) if node in self._layers else (torch.bfloat16, torch.float32)
        return compute([item.to(new) if getattr(item, "dtype", None) is old else item for item in inputs])
