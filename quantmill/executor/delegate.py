"""The base class of custom and learnable quantizers."""

import torch
from torch import nn

from quantmill.quantization import TensorQuantizationConfig


class TorchQuantizeDelegate(nn.Module):
    """Replaces the fake quantization of one config, once given to `TorchExecutor.register_quantize_delegate`.

    Subclasses define `forward`. Those that learn also define `finalize` and `withdraw`, and the rest as needed.
    """

    def forward(self, tensor: torch.Tensor, config: TensorQuantizationConfig) -> torch.Tensor:
        """Return the fake-quantized tensor.

        Args:
            tensor: The float value at the config's input or output.
            config: Holds the policy, the scale and the zero point (`offset`).
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(tensor, config).")

    def trainable_tensors(self) -> list[torch.Tensor]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def step_sizes(self, weight_rate: float, scale_rate: float) -> list[torch.Tensor | float]:
        """Return how far one optimizer step may move each trainable tensor.

        Args:
            weight_rate: The learning rate for weights.
            scale_rate: The learning rate for scales, relative to their size.
        """
        return [scale_rate * tensor.detach().abs() for tensor in self.trainable_tensors()]

    def penalty(self) -> torch.Tensor | float:
        """Return a term to add to the loss, as a fraction of that loss."""
        return 0.0

    def advance(self, progress: float) -> None:
        """Called before each step, with `progress` as the fraction of the steps that is done."""

    def settle(self) -> None:
        """Called after the trainable tensors change: clamp them to their bounds, and update the config."""

    def finalize(self) -> None:
        """Write what was learned to the plan, as an ordinary scale, zero point or parameter."""

    def withdraw(self) -> None:
        """Roll back to the exact state before this delegate."""
