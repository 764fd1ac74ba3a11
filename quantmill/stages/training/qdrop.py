"""QDrop (Wei et al. 2022): leaves activations in float at random while training, which finds flatter minima."""

import torch

from quantmill.executor import TorchQuantizeDelegate
from quantmill.quantization import TensorQuantizationConfig


def mixed(quantized: torch.Tensor, exact: torch.Tensor, share: float) -> torch.Tensor:
    return torch.where(torch.rand_like(exact, dtype=torch.float32) < share, exact, quantized)


class QDrop(TorchQuantizeDelegate):
    """Wraps another delegate, which does the learning."""

    def __init__(self, inner: TorchQuantizeDelegate, share: float) -> None:
        super().__init__()
        self.inner, self.share = inner, share

    def forward(self, tensor: torch.Tensor, config: TensorQuantizationConfig) -> torch.Tensor:
        quantized = self.inner(tensor, config)
        return mixed(quantized, tensor, self.share) if self.inner.training else quantized
