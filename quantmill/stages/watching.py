"""Seeing named tensors of the float model as it runs, with or without their effect on its outputs."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.data import Batch, Samples
from quantmill.executor import TorchExecutor
from quantmill.executor.runner import Compute
from quantmill.executor.torch_executor import Watcher
from quantmill.graph.judged import judged_names
from quantmill.graph.walking import name_of
from quantmill.stages.batches import tracked_batches
from quantmill.stages.fidelity import counts

# A backward pass keeps every activation, so its batches are small.
_BATCH_FOR_GRADIENTS = 2
_TINY = 1e-30


def watch(
    executor: TorchExecutor,
    names: Collection[str],
    samples: Samples,
    description: str,
    see: Callable[[str, torch.Tensor, Batch], None],
) -> None:
    """Call `see` with each of the named tensors, in each batch and each turn of a Loop. Nothing is kept."""
    with torch.no_grad(), _repeatable():
        for batch in tracked_batches(samples, description) if names else ():
            watcher = _on_each(names, lambda name, tensor, batch=batch: see(name, tensor, batch))  # type: ignore[misc]
            executor.run(batch.inputs, quantized=False, watcher=watcher)


def sensitivities(
    executor: TorchExecutor, names: Collection[str], samples: Samples
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor, Batch]]:
    """Yield each named tensor with, for each element, the outputs' relative squared error per squared error there.

    The square of one gradient, taken along random signs, estimates that without bias.
    """
    outputs = judged_names(executor.plan.model.ir)
    small = samples.with_batch_size(min(samples.batch_size, _BATCH_FOR_GRADIENTS))
    with _repeatable():
        for batch in tracked_batches(small, "Weighing errors") if names else ():
            for name, tensor, gradient in _gradients(executor, names, outputs, batch):
                if gradient is None:  # An op without a gradient is in the way: assume that errors pass as they are.
                    yield name, tensor, torch.ones_like(tensor) / (tensor.square().nansum() + _TINY), batch
                else:
                    yield name, tensor, gradient.square().nan_to_num_(0, 0), batch


@torch.enable_grad()
def _gradients(
    executor: TorchExecutor, names: Collection[str], outputs: list[str], batch: Batch
) -> list[tuple[str, torch.Tensor, torch.Tensor | None]]:
    seen: list[tuple[str, torch.Tensor]] = []
    feed = {name: ops.to_torch(value) for name, value in batch.inputs.items()}
    feed |= {name: feed[name].clone().requires_grad_() for name in feed.keys() & names}
    watcher = _on_each(names, lambda name, tensor: seen.append((name, tensor.requires_grad_())))
    results = executor.run(feed, outputs, quantized=False, watcher=watcher).values()
    probe = sum((_along_random_signs(batch.unhidden(result)) for result in results), torch.zeros(()))
    tensors = [tensor for _, tensor in seen]
    connected = probe.requires_grad and tensors
    gradients = torch.autograd.grad(probe, tensors, allow_unused=True) if connected else [None] * len(tensors)
    return [(name, tensor.detach(), gradient) for (name, tensor), gradient in zip(seen, gradients, strict=True)]


def _along_random_signs(output: torch.Tensor) -> torch.Tensor:
    values = torch.where(counts(output), output, 0).float()
    signs = torch.randint_like(values, 2) * 2 - 1
    return (values * signs).sum() / (values.detach().norm() + _TINY)


def _on_each(names: Collection[str], see: Callable[[str, torch.Tensor], None]) -> Watcher:
    def watcher(node: ir.Node, inputs: Sequence[Any], outputs: Sequence[Any], _: Compute) -> None:
        seen = dict(zip(node.outputs, outputs, strict=False))
        for value, tensor in zip(node.inputs, inputs, strict=True):
            # An input of the graph or of a body has no producer, so its first reader stands in.
            if value is not None and value.name in names and value.producer() is None and value.consumers()[0] is node:
                seen[value] = tensor
        for value, tensor in seen.items():
            if value.name in names and tensor.numel():
                see(name_of(value), tensor)

    return watcher


@contextmanager
def _repeatable() -> Iterator[None]:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield
