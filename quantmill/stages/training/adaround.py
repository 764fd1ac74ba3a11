"""AdaRound (Nagel et al. 2020): learns whether each weight rounds down or up."""

import torch
from torch import nn

from quantmill.executor import TorchQuantizeDelegate
from quantmill.numerics import along
from quantmill.quantization import QuantableVariable, TensorQuantizationConfig

_FIRST_POWER, _LAST_POWER = 20.0, 2.0
_WARM_UP_SHARE = 0.1  # Of the steps, before the penalty starts.


class AdaRoundDelegator(TorchQuantizeDelegate):
    """`share` is how far up each weight is. It is soft while training, and a penalty drives it to 0 or 1."""

    def __init__(
        self, config: TensorQuantizationConfig, variable: QuantableVariable, strength: float, rate_factor: float = 5.0
    ) -> None:
        super().__init__()
        self.config, self.variable, self.strength, self._rate_factor = config, variable, strength, rate_factor
        weight = variable.value
        steps = weight / along(config.encoding()[0], weight, config.policy)
        self.floor: torch.Tensor
        self.register_buffer("floor", steps.floor(), persistent=False)
        self.share = nn.Parameter(steps - self.floor)
        self._progress = 0.0

    def forward(self, tensor: torch.Tensor, config: TensorQuantizationConfig) -> torch.Tensor:
        scale, zero_point = (along(part, self.floor, config.policy) for part in config.encoding())
        steps = self.floor + self.share if self.training else config.policy.rounding.apply(self.floor + self.share)
        return steps.clamp(config.policy.qmin - zero_point, config.policy.qmax - zero_point) * scale

    def step_sizes(self, weight_rate: float, scale_rate: float) -> list[torch.Tensor | float]:
        return [self._rate_factor * weight_rate]

    def advance(self, progress: float) -> None:
        self._progress = (progress - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE)

    def penalty(self) -> torch.Tensor | float:
        if self._progress <= 0:
            return 0.0
        power = _FIRST_POWER + (_LAST_POWER - _FIRST_POWER) * self._progress
        return self.strength * (1 - (2 * self.share - 1).abs().pow(power)).sum()

    @torch.no_grad()
    def settle(self) -> None:
        self.share.clamp_(0, 1)

    @torch.no_grad()
    def finalize(self) -> None:
        self.variable.plan.tuned[self.variable.name] = self.eval()(self.share, self.config).cpu().contiguous()
