"""PACT (Choi et al. 2018): a learned clipping range for activations."""

import torch
from torch import nn

from quantmill.executor import TorchQuantizeDelegate
from quantmill.numerics import pact_fake_quantize, scale_from_range
from quantmill.quantization import State, TensorQuantizationConfig

_MIN_SHARE_OF_START = 1e-4  # Keeps the range open.


class PACTFakeQuantize(TorchQuantizeDelegate):
    """Clips to [0, alpha] if calibration saw no negative value, else to [-alpha, alpha] or [n_alpha, alpha].

    With `observing` on, the bounds become the extremes of all that was observed. With `fake_quantizing` off, values
    pass unchanged. Register one instance for every config of a group that quantizes.

    Args:
        config: The calibrated root of a group, with one static scale.
        alpha: The upper bound to start from. By default, that of calibration.
        decay: The weight of the L2 penalty on the bounds.
    """

    def __init__(self, config: TensorQuantizationConfig, alpha: float | None = None, decay: float = 0.0) -> None:
        super().__init__()
        if config.state is not State.ACTIVATED or config.policy.axis is not None or config.policy.dynamic:
            raise ValueError(f"PACT needs a calibrated config with one static scale of its own, which {config} is not.")
        if alpha is not None and not alpha > 0:
            raise ValueError(f"alpha must be above 0, not {alpha}.")
        self.config, self.decay = config, decay
        self.observing, self.fake_quantizing = False, True
        self._start_encoding = scale, zero_point = config.encoding()
        low, high = (config.policy.qmin - zero_point) * scale, (config.policy.qmax - zero_point) * scale
        self.is_signed = bool(low < 0)
        if alpha is not None:
            low, high = torch.full_like(low, -alpha if self.is_signed else 0), torch.full_like(high, alpha)
        self.alpha = nn.Parameter(high)
        self.n_alpha = nn.Parameter(low) if self.is_signed and not config.policy.symmetric else None
        self._start_size = float(high if self.n_alpha is None else high - low)
        self._seen: tuple[torch.Tensor, torch.Tensor] | None = None
        self.settle()

    def bounds(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self.n_alpha is not None:
            return self.n_alpha, self.alpha
        return -self.alpha if self.is_signed else torch.zeros_like(self.alpha), self.alpha

    def forward(self, tensor: torch.Tensor, config: TensorQuantizationConfig) -> torch.Tensor:
        if self.observing:
            self._observe(tensor)
        if not self.fake_quantizing:
            return tensor
        return pact_fake_quantize(tensor, *self.bounds(), config.policy)

    def step_sizes(self, weight_rate: float, scale_rate: float) -> list[torch.Tensor | float]:
        low, high = self.bounds()
        return [scale_rate * (high - low).detach()] * len(self.trainable_tensors())

    def penalty(self) -> torch.Tensor | float:
        """L2 on the bounds, relative to where they started, so that one `decay` suits tensors of any size."""
        return self.decay * sum((bound / self._start_size) ** 2 for bound in self.trainable_tensors())

    @torch.no_grad()
    def settle(self) -> None:
        self.alpha.clamp_(min=_MIN_SHARE_OF_START * self._start_size)
        if self.n_alpha is not None:
            self.n_alpha.clamp_(max=0)
        self.config.activate(*scale_from_range(*self.bounds(), self.config.policy))

    def finalize(self) -> None:
        self.settle()
        self.config.activate(*(tensor.cpu() for tensor in self.config.encoding()))

    @torch.no_grad()
    def withdraw(self) -> None:
        self.config.activate(*self._start_encoding)

    @torch.no_grad()
    def _observe(self, tensor: torch.Tensor) -> None:
        low, high = torch.where(tensor.isfinite(), tensor, 0).aminmax()
        if self._seen is not None:
            low, high = torch.minimum(low, self._seen[0]), torch.maximum(high, self._seen[1])
        self._seen = low, high
        is_mirrored = self.is_signed and self.n_alpha is None
        self.alpha.copy_(torch.maximum(-low, high) if is_mirrored else high)
        if self.n_alpha is not None:
            self.n_alpha.copy_(low)
        self.settle()
