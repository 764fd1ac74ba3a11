"""Adam, with each element's step in its own unit, so that one learning rate suits tensors of any size."""

from collections.abc import Mapping, Sequence

import torch
from torch.optim.adam import adam

from quantmill.executor import TorchQuantizeDelegate
from quantmill.numerics.compiled_kernel import laid_out_as
from quantmill.settings import TrainSettings
from quantmill.stages.training.flat.base import parts

State = dict[str, torch.Tensor]

_MOMENTS = "mean", "square", "count"


class DelegateOptimizer:
    def __init__(self, delegates: Sequence[TorchQuantizeDelegate], settings: TrainSettings) -> None:
        self._delegates = torch.nn.ModuleList(delegates)
        self.delegates = delegates
        self._rates = settings.weight_rate, settings.scale_rate
        self.tensors = [tensor for delegate in delegates for tensor in delegate.trainable_tensors()]
        self.moments: State = {
            f"{moment}.{index}": tensor.new_zeros(()) if moment == "count" else torch.zeros_like(tensor)
            for index, tensor in enumerate(self.tensors)
            for moment in _MOMENTS
        }
        # A tensor, so that a lowered step reads each new value.
        self._lr_factor = self.tensors[0].new_zeros(()) if self.tensors else torch.zeros(())

    def advance(self, progress: float, lr_factor: float) -> None:
        """Call this before each step."""
        self._lr_factor.fill_(lr_factor)
        for delegate in self.delegates:
            delegate.advance(progress)

    def gradients(self, loss: torch.Tensor) -> dict[int, torch.Tensor]:
        """Return those that there are, by their place in `tensors`. They are linear in the loss, penalties included."""
        if not loss.requires_grad or not self.tensors:
            return {}
        penalties = [penalty for delegate in self.delegates if torch.is_tensor(penalty := delegate.penalty())]
        total = loss + loss.detach() * sum(penalties) if penalties else loss
        gradients = torch.autograd.grad(total, self.tensors, allow_unused=True)
        return {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}

    def apply(self, gradients: Mapping[int, torch.Tensor]) -> None:
        if gradients:
            self._move(gradients)
            self.settle()

    @torch.no_grad()
    def _move(self, gradients: Mapping[int, torch.Tensor]) -> None:
        sizes = [size for delegate in self.delegates for size in delegate.step_sizes(*self._rates)]
        # Adam moves these from zero, by about one at most; each move is then scaled and applied to its tensor.
        tensors = [self.tensors[index] for index in gradients]
        moves = _zeros_like(tensors)
        means, squares, counts = ([self.moments[f"{moment}.{index}"] for index in gradients] for moment in _MOMENTS)
        alike = [laid_out_as(move, gradient) for move, gradient in zip(moves, gradients.values(), strict=True)]
        options = dict(amsgrad=False, beta1=0.9, beta2=0.99, weight_decay=0.0, eps=1e-15, maximize=False)
        adam(moves, alike, means, squares, [], counts, fused=True, lr=self._lr_factor, **options)  # type: ignore[arg-type]
        batched = []
        for tensor, move, size in zip(tensors, moves, (sizes[index] for index in gradients), strict=True):
            if not isinstance(size, torch.Tensor):
                tensor.add_(move, alpha=size)
            elif size.shape != tensor.shape:
                tensor.addcmul_(move, size)
            else:
                batched.append((tensor, move, size))
        if batched:
            torch._foreach_addcmul_(*zip(*batched, strict=True))

    def state(self) -> list[torch.Tensor]:
        """Return the delegates' parameters and buffers themselves."""
        return list(self._delegates.state_dict().values())

    def varying(self) -> list[torch.Tensor]:
        """Return every tensor that changes from step to step."""
        return [*self.state(), *self.moments.values(), self._lr_factor]

    def snapshot(self) -> State:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self._delegates.state_dict().items()}

    def restore(self, snapshot: State, moments: State | None = None) -> None:
        """Without `moments`, Adam starts afresh."""
        self._delegates.load_state_dict(snapshot)
        for name, moment in self.moments.items():
            if moments:
                moment.copy_(moments[name])
            else:
                moment.zero_()
        self.settle()

    def settle(self) -> None:
        for delegate in self.delegates:
            delegate.settle()


def _zeros_like(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """In one call, where they are all contiguous and of one type."""
    if not all(tensor.is_contiguous() and tensor.dtype == tensors[0].dtype for tensor in tensors):
        return [torch.zeros_like(tensor) for tensor in tensors]
    return parts(tensors[0].new_zeros(sum(map(torch.numel, tensors))), [tensor.shape for tensor in tensors])
