"""How much an error in each element of a tensor moves the model's outputs, to first order."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from quantmill.data import Batch, Samples, first
from quantmill.executor import TorchExecutor
from quantmill.executor.gradient_executor import GradientExecutor
from quantmill.executor.runner import Compute
from quantmill.graph import PreparedModel
from quantmill.graph.analysis.compared_tensors import fitted_names
from quantmill.graph.nodes import name_of
from quantmill.memory import trim_heap
from quantmill.quantization import Plan, State
from quantmill.stages.batches import tracked_batches, with_bounded_logits
from quantmill.stages.rng import repeatable
from quantmill.stages.sqnr import as_numbers, is_unmasked

# A backward pass keeps every activation, so its batches are small, unless the samples are.
_MIN_BATCH_SIZE = 2
_ELEMENTS_IN_A_BATCH = 512  # Of one input, such as tokens.
_SAMPLES_TO_MEASURE = 8
_TINY = 1e-30


def sensitivities(
    executor: TorchExecutor, names: Collection[str], samples: Samples
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor, Batch]]:
    """Yield each named tensor with, for each element, the outputs' relative squared error per squared error there.

    The square of one gradient, taken along random signs, estimates that without bias (Hutchinson's estimator).
    """
    for name, tensor, gradient, batch in gradients(executor, names, samples):
        yield name, tensor, gradient.square().nan_to_num_(0, 0), batch


def gradients(
    executor: TorchExecutor, names: Collection[str], samples: Samples
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor, Batch]]:
    """Yield each named tensor with the gradient of the `probe`."""
    executor = GradientExecutor(executor.plan, executor.device)
    outputs, taps = fitted_names(executor.plan.model.ir), _Taps(executor.plan, names)
    with repeatable(executor.device):
        for batch in small_batches(samples, executor.plan.model) if names else ():
            with torch.enable_grad():
                found = taps.gradients(probe(executor.run_through(taps.interceptor, batch.inputs, outputs), batch))
            while found:
                name, tensor, gradient = found.pop()
                if gradient is None:  # An op without a gradient is in the way: assume that errors pass unchanged.
                    gradient = (torch.randint_like(tensor, 2) * 2 - 1) / (tensor.square().nansum() + _TINY).sqrt()
                yield name, tensor, gradient.nan_to_num(0, 0, 0), batch
    trim_heap()


def small_batches(samples: Samples, model: PreparedModel) -> Iterator[Batch]:
    samples = with_bounded_logits(samples, model)
    few = first(samples, _SAMPLES_TO_MEASURE).with_batch_size(1).batches()
    longest = max([1, *(np.size(array) for batch in few for array in batch.inputs.values())])
    size = max(_MIN_BATCH_SIZE if model.is_small else 1, _ELEMENTS_IN_A_BATCH // longest)
    return tracked_batches(samples.with_batch_size(min(samples.batch_size, size)), "Measuring sensitivity")


def probe(outputs: Mapping[str, Any], batch: Batch) -> torch.Tensor | int:
    """Return a number whose squared change is, on average, the outputs' relative squared error."""
    return sum(_along_random_signs(batch.unmasked(as_numbers(output))) for output in outputs.values())


def tap(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same values, with a gradient of their own."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


class _Taps:
    """A tensor that its consumers quantize is tapped at those, since a float consumer beside them sees no error."""

    def __init__(self, plan: Plan, names: Collection[str]) -> None:
        self._at_consumers = {
            (port.node, port.value)
            for port in plan.ports()
            if port.value.name in names
            and port.value.producer() is not port.node
            and port.config.state not in (State.OVERLAPPED, State.FP32)
        }
        self._at_producers = set(names) - {name_of(value) for _, value in self._at_consumers}
        self._tapped: dict[tuple[str, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def interceptor(self, node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
        ports = zip(node.inputs, inputs, strict=True)
        results = compute(
            [self._tap(value, item) if (node, value) in self._at_consumers else item for value, item in ports]
        )
        made = zip(node.outputs, results, strict=False)
        return [self._tap(value, item) if value.name in self._at_producers else item for value, item in made]

    def gradients(self, total: torch.Tensor | int) -> list[tuple[str, torch.Tensor, torch.Tensor | None]]:
        """Return what was tapped since the last call."""
        tapped = [(name, view) for (name, _), (_, view) in self._tapped.items() if view.numel()]
        self._tapped = {}
        found: Sequence[torch.Tensor | None] = [None] * len(tapped)
        if isinstance(total, torch.Tensor) and total.requires_grad and tapped:
            found = torch.autograd.grad(total, [view for _, view in tapped], allow_unused=True)
        return [(name, view.detach(), gradient) for (name, view), gradient in zip(tapped, found, strict=True)]

    def _tap(self, value: ir.Value | None, tensor: torch.Tensor) -> torch.Tensor:
        assert value is not None
        key = name_of(value), id(tensor)  # A Loop makes several tensors of one name. Keeping each keeps its id taken.
        if key not in self._tapped:
            self._tapped[key] = tensor, tap(tensor)
        return self._tapped[key][1]


def _along_random_signs(output: torch.Tensor) -> torch.Tensor:
    values = output.float().flatten()
    if values.numel() and not is_unmasked(torch.stack(values.detach().aminmax())).all():
        values = torch.where(is_unmasked(values), values, 0)
    return values @ torch.randint_like(values, 2).mul_(2).sub_(1) / (values.detach().norm() + _TINY)
