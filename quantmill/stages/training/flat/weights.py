"""LSQ on many weights in one call."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from quantmill.numerics import fake_quantize, valid_scale
from quantmill.quantization import TensorQuantizationConfig
from quantmill.stages.training.flat.base import MIN_SHARE_OF_START, FlatDelegate, Variables, joined, parts
from quantmill.stages.training.flat.rows import RowLayout, row_policy
from quantmill.stages.training.lsq import has_free_scale, weight_scale_rate


class WeightRows(FlatDelegate):
    """Weights that agree in their `row_policy`, quantized once a step."""

    index: Tensor
    start_scale: Tensor
    start_offset: Tensor

    def __init__(self, variables: Variables) -> None:
        super().__init__(variables)
        self.policy = row_policy(next(iter(variables)).policy)[0]
        self._layouts = {config: RowLayout(item.value.shape, config.policy) for config, item in variables.items()}
        scales, offsets = zip(*(config.encoding() for config in variables), strict=True)
        self.scale_shapes = [scale.shape for scale in scales]
        firsts = accumulate((scale.numel() for scale in scales), initial=0)
        places = zip(self._layouts.values(), self.scale_shapes, firsts, strict=False)
        index = torch.cat([layout.scale_indices(shape) + first for layout, shape, first in places])
        self.hold(index=index, start_scale=joined(scales), start_offset=joined(offsets))
        self._quantized: dict[TensorQuantizationConfig, Tensor] = {}

    def start_rows(self) -> Tensor:
        return torch.cat([self._layouts[config].to_rows(item.value.cpu()) for config, item in self.variables.items()])

    def quantized_rows(self) -> Tensor:
        raise NotImplementedError

    def learning(self, tensor: Tensor, config: TensorQuantizationConfig) -> Tensor:
        self._quantized = self._quantized or self._weights(self.quantized_rows())
        return self._quantized[config.dominated_by].to(tensor.dtype)

    def advance(self, progress: float) -> None:
        self._quantized = {}

    def write_rows(self, rows: Tensor) -> None:
        for config, weight in self._weights(rows).items():
            variable = self.variables[config]
            variable.plan.tuned[variable.name] = weight.clone(memory_format=torch.contiguous_format)

    def _weights(self, rows: Tensor) -> dict[TensorQuantizationConfig, Tensor]:
        split = rows.split([layout.rows for layout in self._layouts.values()])
        return {
            config: layout.from_rows(part) for (config, layout), part in zip(self._layouts.items(), split, strict=True)
        }


class FlatWeights(WeightRows):
    def __init__(self, variables: Variables, rate_factor: float) -> None:
        super().__init__(variables)
        self._rate_factor = rate_factor
        self.weight = nn.Parameter(self.start_rows())
        self.scale = nn.Parameter(self.start_scale.clone()) if has_free_scale(self.policy) else None
        self.offset = None if self.policy.symmetric else nn.Parameter(self.start_offset.clone())

    def quantized_rows(self) -> Tensor:
        scale, offset = self._encoding()
        return fake_quantize(self.weight, scale[self.index], offset[self.index], self.policy)

    def step_sizes(self, weight_rate: float, scale_rate: float) -> list[Tensor | float]:
        weight_rate *= self._rate_factor
        sizes: list[Tensor | float] = [weight_rate * self.start_scale[self.index, None]]
        if self.scale is not None:
            sizes.append(weight_scale_rate(scale_rate, self.policy) * self.start_scale)
        if self.offset is not None:
            sizes.append(scale_rate * (self.policy.qmax - self.policy.qmin))
        return sizes

    @torch.no_grad()
    def settle(self) -> None:
        self._quantized = {}
        if self.scale is not None:
            self.scale.clamp_(min=MIN_SHARE_OF_START * self.start_scale)
        if self.offset is not None:
            self.offset.clamp_(self.policy.qmin, self.policy.qmax)

    def write_to_plan(self) -> None:
        self.write_rows(self.weight)
        scales, offsets = (parts(flat, self.scale_shapes) for flat in self._encoding())
        for config, scale, offset in zip(self.variables, scales, offsets, strict=True):
            config.activate(valid_scale(scale, self.policy), offset.round())

    def _encoding(self) -> tuple[Tensor, Tensor]:
        return (
            self.start_scale if self.scale is None else self.scale,
            self.start_offset if self.offset is None else self.offset,
        )
