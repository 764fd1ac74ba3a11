"""The scales and zero points of all activations, learned with LSQ."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from quantmill.numerics import fake_quantize, valid_scale
from quantmill.quantization import Port, TensorQuantizationConfig
from quantmill.stages.training.flat.base import MIN_SHARE_OF_START, FlatDelegate, Variables, joined, parts
from quantmill.stages.training.lsq import has_free_scale


class FlatScales(FlatDelegate):
    lowest: Tensor
    highest: Tensor
    relative_steps: Tensor
    absolute_steps: Tensor

    def __init__(self, variables: Variables, ports: Sequence[Port]) -> None:
        super().__init__(variables)
        scales, offsets = zip(*(config.encoding() for config in variables), strict=True)
        self.encodings = nn.Parameter(joined(scales + offsets))
        self._shapes = [scale.shape for scale in scales]
        facts = [(c.policy.qmin, c.policy.qmax, has_free_scale(c.policy), not c.policy.symmetric) for c in variables]
        counts = torch.tensor([shape.numel() for shape in self._shapes])
        qmin, qmax, is_free, is_asymmetric = torch.tensor(facts).float().repeat_interleave(counts, 0).T
        start, zeros = joined(scales), torch.zeros_like(qmin)
        self.hold(
            lowest=torch.cat([MIN_SHARE_OF_START * start, qmin]),
            highest=torch.cat([zeros + torch.inf, qmax]),
            relative_steps=torch.cat([is_free, zeros]),
            absolute_steps=torch.cat([zeros, is_asymmetric * (qmax - qmin)]),
        )
        self._encodings: dict[TensorQuantizationConfig, tuple[Tensor, Tensor]] = {}
        uses = Counter((port.value, port.config.dominated_by) for port in ports if port.config.rounds)
        self._consumers = {config: uses[value, config.dominated_by] for _, value, config in ports}
        self._awaited: dict[TensorQuantizationConfig, tuple[Tensor, Tensor, int]] = {}

    def learning(self, tensor: Tensor, config: TensorQuantizationConfig) -> Tensor:
        root, self._encodings = config.dominated_by, self._encodings or self._split()
        if not tensor.numel():
            return tensor
        # A tensor with several consumers is quantized once, and kept until the last.
        source, result, left = self._awaited.pop(root, (None, tensor, 0))
        if source is not tensor:
            result, left = fake_quantize(tensor, *self._encodings[root], config.policy), self._consumers[config]
        if left > 1:
            self._awaited[root] = tensor, result, left - 1
        return result

    def advance(self, progress: float) -> None:
        self._encodings, self._awaited = {}, {}

    def step_sizes(self, weight_rate: float, scale_rate: float) -> list[Tensor | float]:
        return [
            torch.addcmul(scale_rate * self.absolute_steps, scale_rate * self.relative_steps, self.encodings.detach())
        ]

    @torch.no_grad()
    def settle(self) -> None:
        self.encodings.clamp_(self.lowest, self.highest)

    def write_to_plan(self) -> None:
        for config, (scale, offset) in self._split().items():
            config.activate(valid_scale(scale, config.policy), offset.round())

    def _split(self) -> dict[TensorQuantizationConfig, tuple[Tensor, Tensor]]:
        pieces, count = parts(self.encodings, self._shapes * 2), len(self._shapes)
        return dict(zip(self.variables, zip(pieces[:count], pieces[count:], strict=True), strict=True))
