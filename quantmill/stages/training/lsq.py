"""LSQ: learned step size (Esser et al. 2020), with the learned zero points of LSQ+ (Bhalgat et al. 2020)."""

import torch
from torch import nn

from quantmill.executor import TorchQuantizeDelegate
from quantmill.numerics import NumberFormat, Policy, along, valid_scale
from quantmill.quantization import QuantableVariable, State, TensorQuantizationConfig

# A change of scale moves a weight by as many steps as its quantized value is large, which undoes GPTQ's
# rounding. So the scale of a weight with a larger qmax than this has a lower learning rate.
_REFERENCE_QMAX = 2
# A bias has no step to speak of, so it moves as a 4-bit weight of its size would.
_STEPS_IN_A_BIAS = 16


class LSQDelegator(TorchQuantizeDelegate):
    """Trains a config's scale and zero point with LSQ, and its variable if that is a parameter.

    From construction until `finalize` or `withdraw`, the config and the plan hold the very tensors that train, so
    every port that borrows the scale, and every bias scale derived from it, sees the current value.

    Args:
        config: A calibrated config. Only the root of a group has a scale and zero point to train.
        variable: The tensor that it quantizes, from `Plan.variable`.
        is_parameter_trainable: Whether a weight or bias trains too.
        is_scale_trainable: Whether the scale trains. One that is a power of two, or of a float format, never does.
        is_offset_trainable: Whether the zero point of an asymmetric config trains.
    """

    def __init__(
        self,
        config: TensorQuantizationConfig,
        variable: QuantableVariable,
        is_parameter_trainable: bool = True,
        is_scale_trainable: bool = True,
        is_offset_trainable: bool = True,
    ) -> None:
        super().__init__()
        self.config, self.variable = config, variable
        policy = config.policy
        owns_scale = config.state is State.ACTIVATED and config.dominated_by is config and config.scale is not None
        self._start_encoding = config.encoding() if owns_scale else None
        self._start_parameter = variable.plan.tuned.get(variable.name)
        self.parameter = _learned(variable.value) if is_parameter_trainable and variable.is_parameter else None
        self.scale = _learned(config.scale) if is_scale_trainable and owns_scale and has_free_scale(policy) else None
        self.offset = _learned(config.offset) if is_offset_trainable and owns_scale and not policy.symmetric else None
        self._bind(self.parameter, self.scale, self.offset)

    def forward(self, tensor: torch.Tensor, config: TensorQuantizationConfig) -> torch.Tensor:
        return config.fake_quantize(tensor)

    def step_sizes(self, weight_rate: float, scale_rate: float) -> list[torch.Tensor | float]:
        policy, sizes = self.config.policy, list[torch.Tensor | float]()
        if self.parameter is not None:
            if self.config.rounds and not self.config.derived_from:
                step = along(self.config.encoding()[0], self.parameter, policy)
            else:
                step = bias_step(self.parameter)
            sizes.append(weight_rate * step.detach())
        if self.scale is not None:
            rate = weight_scale_rate(scale_rate, policy) if self.variable.is_parameter else scale_rate
            sizes.append(rate * self.scale.detach())
        if self.offset is not None:
            sizes.append(scale_rate * (policy.qmax - policy.qmin))
        return sizes

    @torch.no_grad()
    def settle(self) -> None:
        if self.scale is not None:
            self.scale.copy_(valid_scale(self.scale, self.config.policy))
        if self.offset is not None:
            self.offset.clamp_(self.config.policy.qmin, self.config.policy.qmax)
        self._bind(self.parameter, self.scale, self.offset)

    def finalize(self) -> None:
        self.settle()
        parameter, scale, offset = (
            None if tensor is None else tensor.detach().to("cpu", copy=True).contiguous()
            for tensor in (self.parameter, self.scale, self.offset)
        )
        self._bind(parameter, scale, None if offset is None else offset.round())

    def withdraw(self) -> None:
        if self._start_encoding is not None:
            self.config.activate(*self._start_encoding)
        if self.parameter is None:
            return
        if self._start_parameter is None:
            self.variable.plan.tuned.pop(self.variable.name, None)
        else:
            self.variable.plan.tuned[self.variable.name] = self._start_parameter

    def _bind(self, parameter: torch.Tensor | None, scale: torch.Tensor | None, offset: torch.Tensor | None) -> None:
        if parameter is not None:
            self.variable.plan.tuned[self.variable.name] = parameter
        if self._start_encoding is not None:
            # What does not train stays as it is, on whichever device it is.
            kept_scale, kept_offset = self.config.encoding()
            self.config.activate(kept_scale if scale is None else scale, kept_offset if offset is None else offset)


def has_free_scale(policy: Policy) -> bool:
    return policy.format is NumberFormat.INTEGER and not policy.power_of_two


def weight_scale_rate(scale_rate: float, policy: Policy) -> float:
    return scale_rate / max(policy.qmax / _REFERENCE_QMAX, 1)


def bias_step(bias: torch.Tensor) -> torch.Tensor:
    return bias.abs().mean() / _STEPS_IN_A_BIAS


def _learned(start: torch.Tensor | None) -> nn.Parameter:
    assert start is not None
    layout = torch.channels_last if start.ndim == 4 else torch.contiguous_format
    return nn.Parameter(start.detach().clone(memory_format=layout))
