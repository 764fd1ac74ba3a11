"""Running graphs in torch, in float or as quantized."""

from quantmill.executor.delegate import TorchQuantizeDelegate
from quantmill.executor.torch_executor import TorchExecutor

__all__ = ["TorchExecutor", "TorchQuantizeDelegate"]
