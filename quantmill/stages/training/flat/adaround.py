"""AdaRound (Nagel et al. 2020): learns whether each weight rounds down or up."""

import torch
from torch import Tensor, nn

from quantmill.stages.training.flat.base import Variables
from quantmill.stages.training.flat.weights import WeightRows

_FIRST_POWER, _LAST_POWER = 20.0, 2.0
_WARM_UP_SHARE = 0.1  # Of the steps, before the penalty starts.
_RATE_FACTOR, _MAX_RATE = 5.0, 0.05
_USUAL_STEPS = 250  # With fewer the rate rises, or the shares would not reach 0 or 1.


class FlatAdaRound(WeightRows):
    """`share` is how far up each weight is. It is soft while training, and a penalty drives it to 0 or 1."""

    floor: Tensor
    progress: Tensor

    def __init__(self, variables: Variables, strength: float, steps: int | None) -> None:
        super().__init__(variables)
        self._strength, self._rate_factor = strength, _RATE_FACTOR * max(_USUAL_STEPS / (steps or _USUAL_STEPS), 1)
        unrounded = self.start_rows() / self.start_scale[self.index, None]
        self.hold(floor=unrounded.floor())
        self.share = nn.Parameter(unrounded - self.floor)
        self.register_buffer("progress", torch.zeros(()))

    def quantized_rows(self) -> Tensor:
        return self._dequantized(self.floor + self.share)

    def step_sizes(self, weight_rate: float, scale_rate: float) -> list[Tensor | float]:
        return [min(self._rate_factor * weight_rate, _MAX_RATE)]

    def advance(self, progress: float) -> None:
        super().advance(progress)
        self.progress.fill_((progress - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE))

    def penalty(self) -> Tensor | float:
        power = _FIRST_POWER + (_LAST_POWER - _FIRST_POWER) * self.progress
        return self._strength * (self.progress > 0) * (1 - (2 * self.share - 1).abs().pow(power)).sum()

    @torch.no_grad()
    def settle(self) -> None:
        self.share.clamp_(0, 1)

    def write_to_plan(self) -> None:
        self.write_rows(self._dequantized(self.policy.rounding.apply(self.floor + self.share)))

    def _dequantized(self, steps: Tensor) -> Tensor:
        scale, zero_point = self.start_scale[self.index, None], self.start_offset[self.index, None]
        return steps.clamp(self.policy.qmin - zero_point, self.policy.qmax - zero_point) * scale
