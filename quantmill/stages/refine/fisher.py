"""Hessians of the model's output error with respect to a layer's weights, sketched from gradients (Tseng et al. 2025).

The inputs' covariance takes every position to matter alike, and by itself. But where the model pools or attends, an
error that is the same at all positions adds up, and a few positions matter most. The Fisher matrix knows both.
"""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from quantmill.data import Samples
from quantmill.executor import TorchExecutor
from quantmill.executor.runner import Compute
from quantmill.graph.analysis.compared_tensors import fitted_names
from quantmill.stages.refine.layers import Layer
from quantmill.stages.sensitivity import probe, small_batches, tap

_ROWS_PER_INPUT = 6
_MIN_SKETCH, _MAX_SKETCH = 8, 64  # Rows a sample.
_ROWS_AT_ONCE = 512
_MAX_SHARE = 0.8  # The covariance has the rest, as it rests on more rows.
_MAX_BYTES = 600 << 20


class Fisher:
    """A row is the gradient of a random mix of output channels, so all channels share one matrix."""

    def __init__(self, layer: Layer, samples: int) -> None:
        self._layer, self.rows = layer, 0
        self._sketch = min(max(math.ceil(_ROWS_PER_INPUT * layer.row_length / samples), _MIN_SKETCH), _MAX_SKETCH)
        self._pending: list[Tensor] = []

    def add(self, inputs: Tensor, gradient: Tensor, samples: int) -> None:
        layer, patches = self._layer, self._layer.patches(inputs)
        samples = math.gcd(len(patches), samples)
        patches = patches.reshape(samples, -1, patches.shape[1], layer.groups, layer.inputs // layer.groups)
        steps = layer.config.encoding()[0].to(gradient.device).flatten()  # A channel's error grows with its scale.
        gradient = gradient.movedim(layer.channel_axis, -1).nan_to_num(0, 0, 0) * steps
        gradient = gradient.reshape(*patches.shape[:2], layer.groups, -1)
        mixes = gradient.new_empty(samples, layer.groups, self._sketch, gradient.shape[-1]).normal_()
        weights = torch.einsum("bgjo,bpgo->bgjp", mixes[:, :, : gradient.shape[-1]], gradient)
        rows = torch.einsum("bgjp,bptgc->gbjct", weights, patches).flatten(3).flatten(1, 2)
        totals = weights.sum(3).transpose(0, 1).flatten(1)[..., None]
        if not self.rows:
            # Sums are taken about a rough mean, as a large one would cost float32 its digits.
            self._origin = patches.mean((0, 1)).permute(1, 2, 0).flatten(1)[:, None]
            self._sums = rows.new_zeros(layer.groups, layer.row_length + 1, layer.row_length + 1)
        self.rows += samples * min(weights.shape[2:])
        self._pending.append(torch.cat([rows - totals * self._origin, totals], 2))
        if sum(part.shape[1] for part in self._pending) >= _ROWS_AT_ONCE:
            self._flush()

    def mixed_into(self, squares: Tensor, mean: Tensor | float) -> Tensor:
        """Return the Hessian to round with, from the inputs' products about `mean`."""
        if not self.rows:
            return squares
        self._flush()
        shift, sums = mean - self._origin, self._sums
        cross = sums[:, -1:, :-1] - sums[:, -1:, -1:] * shift / 2
        fisher = sums[:, :-1, :-1] - shift.mT * cross - cross.mT * shift
        ours, theirs = (matrix.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] for matrix in (fisher, squares))
        share = _MAX_SHARE * self.rows / (self.rows + self._layer.row_length)
        mixed = fisher.mul_(theirs / ours).lerp_(squares, 1 - share)
        return torch.where((ours > 0) & ours.isfinite(), mixed, squares)

    def _flush(self) -> None:
        if self._pending:
            rows, self._pending = torch.cat(self._pending, 1), []
            self._sums.baddbmm_(rows.mT, rows)


class Fishers:
    """Hands out each layer's matrix in turn. One pass over the samples serves as many layers as fit in memory."""

    def __init__(self, executor: TorchExecutor, layers: Sequence[Layer], samples: Samples) -> None:
        self._executor, self._waiting, self._samples = executor, list(layers), samples
        self._ready: dict[Layer, Fisher] = {}

    def take(self, layer: Layer) -> Fisher | None:
        if layer in self._waiting:
            layers, room = [], _MAX_BYTES
            del self._waiting[: self._waiting.index(layer)]
            while self._waiting and room > 0:
                layers.append(self._waiting.pop(0))
                room -= 4 * layers[-1].groups * layers[-1].row_length ** 2
            self._ready = self._measured(layers)
        return self._ready.pop(layer, None)

    def _measured(self, layers: list[Layer]) -> dict[Layer, Fisher]:
        fishers = {layer.node: Fisher(layer, len(self._samples)) for layer in layers}
        tapped: list[tuple[Fisher, Tensor, Tensor]] = []

        def interceptor(node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
            outputs = compute(inputs)
            if node not in fishers or not outputs[0].numel():
                return outputs
            tapped.append((fishers[node], inputs[0].detach(), tap(outputs[0])))
            return [tapped[-1][2]]

        names = fitted_names(self._executor.plan.model.ir)
        for batch in small_batches(self._samples, self._executor.plan.model):
            with torch.enable_grad():
                total = probe(self._executor.run_through(interceptor, batch.inputs, names), batch)
            if isinstance(total, Tensor) and total.requires_grad and tapped:
                gradients = torch.autograd.grad(total, [output for _, _, output in tapped], allow_unused=True)
                for (fisher, inputs, _), gradient in zip(tapped, gradients, strict=True):
                    if gradient is not None:
                        fisher.add(inputs, gradient, batch.count + batch.padding)
            tapped.clear()
        return {layer: fishers[layer.node] for layer in layers}
