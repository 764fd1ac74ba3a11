"""The simulation beside the float model, at every tensor: how far it has drifted there, and what values lie there."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from quantmill.data import Batch, Samples
from quantmill.executor import TorchExecutor
from quantmill.executor.runner import Compute
from quantmill.graph.analysis.compared_tensors import compared_names
from quantmill.graph.analysis.selections import held_names, holding
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan
from quantmill.stages.calibration.histogram import Histogram
from quantmill.stages.hooks import repeatable
from quantmill.stages.sqnr import ErrorSums

# Of all the float tensors of a batch together, which wait for the simulation's.
_MOST_KEPT_VALUES = 1 << 24


@dataclass
class Trace:
    error_sums: dict[str, ErrorSums] = field(default_factory=lambda: defaultdict(ErrorSums))
    histograms: dict[str, Histogram] = field(default_factory=lambda: defaultdict(Histogram))


@torch.no_grad()
def trace(plan: Plan, samples: Samples, counted: Collection[str], device: torch.device | str) -> Trace:
    """Compare the main graph's float tensors, and make a histogram of the activations named in `counted`."""
    executor, found = TorchExecutor(plan, device), Trace()
    graph, kept = plan.model.ir.graph, dict[str, torch.Tensor]()
    most = _MOST_KEPT_VALUES // max(graph.num_nodes(), 1)

    def floats(node: ir.Node, outputs: Sequence[Any]) -> list[tuple[str, torch.Tensor]]:
        made = zip(node.outputs, outputs, strict=False) if node.graph is graph else ()
        return [(name_of(value), tensor) for value, tensor in made if _holds_floats(tensor)]

    def in_float(batch: Batch, node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
        outputs = compute(inputs)
        kept.update((name, _some_of(batch.unmasked(tensor), most)) for name, tensor in floats(node, outputs))
        for value, tensor in zip((*node.inputs, *node.outputs), (*inputs, *outputs), strict=False):
            if value is not None and value.name in counted and _stands_for(node, value) and _holds_floats(tensor):
                found.histograms[name_of(value)] += Histogram.of(batch.unmasked(tensor))
        return outputs

    def simulated(batch: Batch, node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
        outputs = executor.compute_quantized(node, inputs, compute)
        for name, tensor in floats(node, outputs):
            result = _some_of(batch.unmasked(tensor), most)
            if name in kept and kept[name].shape == result.shape:
                found.error_sums[name].add(kept.pop(name), result)
        return outputs

    held = held_names(plan.model.ir)
    wanted = list(dict.fromkeys([*map(name_of, graph.outputs), *compared_names(plan.model.ir), *held]))
    for batch in samples.batches():
        with repeatable(executor.device):
            reference = executor.run_through(partial(in_float, batch), batch.inputs, wanted)
        with repeatable(executor.device):
            executor.run_through(partial(simulated, batch), holding(batch.inputs, reference, held), wanted)
        kept.clear()
    return found


def _stands_for(node: ir.Node, value: ir.Value) -> bool:
    """A graph's input has no producer, so each of its readers counts it, which leaves the shares as they are."""
    return value.producer() in (node, None)


def _holds_floats(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel() > 0


def _some_of(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """A stride that shares no factor with any axis visits every channel and position alike."""
    if tensor.numel() <= most:
        return tensor
    stride = math.ceil(tensor.numel() / most)
    while math.gcd(stride, tensor.numel()) > 1:
        stride += 1
    return tensor.flatten()[::stride].clone()
