"""Adam, with each element's step in its own unit, so that one rate suits tensors of any size."""

from collections.abc import Sequence

import torch

from quantmill.executor import TorchQuantizeDelegate
from quantmill.settings import TrainSettings


class DelegateOptimizer:
    def __init__(self, delegates: Sequence[TorchQuantizeDelegate], settings: TrainSettings) -> None:
        self._delegates = delegates
        self._rates = settings.weight_rate, settings.scale_rate
        self._tensors = [tensor for delegate in delegates for tensor in delegate.trainable_tensors()]
        # Adam moves these from zero, by about one at most; each move is then scaled and applied to its tensor.
        self._moves = [torch.zeros_like(tensor) for tensor in self._tensors]
        self._adam = torch.optim.Adam(self._moves, lr=1.0, betas=(0.9, 0.99), eps=1e-15)

    def step(self, loss: torch.Tensor, pace: float) -> None:
        if not loss.requires_grad:
            return
        gradients = torch.autograd.grad(loss, self._tensors, allow_unused=True)
        sizes = [size for delegate in self._delegates for size in delegate.step_sizes(*self._rates)]
        with torch.no_grad():
            for move, gradient, size in zip(self._moves, gradients, sizes, strict=True):
                move.zero_()
                move.grad = None if gradient is None else gradient * size
            self._adam.step()
            for tensor, move, size in zip(self._tensors, self._moves, sizes, strict=True):
                tensor.add_(move * size, alpha=pace)
        self._settle()

    def snapshot(self) -> list[torch.Tensor]:
        return [tensor.detach().clone() for tensor in self._tensors]

    @torch.no_grad()
    def restore(self, snapshot: Sequence[torch.Tensor]) -> None:
        for tensor, saved in zip(self._tensors, snapshot, strict=True):
            tensor.copy_(saved)
        self._adam.state.clear()
        self._settle()

    def _settle(self) -> None:
        for delegate in self._delegates:
            delegate.settle()
