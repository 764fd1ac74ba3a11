"""Where the error comes from, by simulation on a few samples: for the report, and for the warning of a poor result."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from quantmill.data import Batch, Samples
from quantmill.errors import first_line
from quantmill.executor import TorchExecutor
from quantmill.executor.runner import Compute
from quantmill.findings import Findings
from quantmill.graph.analysis.compared_tensors import compared_names
from quantmill.graph.analysis.operands import weight_indices
from quantmill.graph.analysis.selections import held_names, holding
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan, Port, TensorQuantizationConfig
from quantmill.stages.attribution import LayerError, fusions, layer_errors
from quantmill.stages.batches import with_bounded_logits
from quantmill.stages.calibration.histogram import Histogram
from quantmill.stages.rng import repeatable
from quantmill.stages.sqnr import SQNR_LIMIT_DB, ErrorSums
from quantmill.stages.verify.tensors import configs_by_tensor, format_of, spread_of, tensor_table

_SAMPLES = 8
_SHOWN = 6
_NAMED = 3
# Of all the float tensors of a batch together, which wait for the simulation's.
_MAX_KEPT_VALUES = 1 << 24


def diagnose(plan: Plan, samples: Samples, max_samples: int, device: torch.device | str) -> Findings:
    """The file is made and measured by now, so a graph that defeats the analysis costs only the analysis."""
    try:
        return Findings(details=_analysed(plan, samples.some(min(max_samples, _SAMPLES), seed=0), device))
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        return Findings(notes=[f"The error could not be traced to layers ({cause})."])


def causes(diagnosis: Findings) -> str:
    """Return what the warning of a poor result says of its causes and their remedies."""
    found = diagnosis.details.get("sensitivity")
    if not found or not found["layers"]:
        return "Use more bits, or train."
    named = [layer for layer in found["layers"][:_NAMED] if layer["share"] >= found["layers"][0]["share"] / 10]
    worst = ", ".join(f"{layer['name']} ({layer['share']:.0%})" for layer in named)
    return (
        f"Simulated, {found['weights']:.0%} of the error comes from weights and {1 - found['weights']:.0%} from "
        f"activations; the layers that add most are {worst}. "
        "Keep those in float with overrides, use more bits, or train."
    )


def _analysed(plan: Plan, samples: Samples, device: torch.device | str) -> dict[str, Any]:
    samples = with_bounded_logits(samples, plan.model)
    errors = layer_errors(plan, samples, device)
    layers = [layer for layer in errors if 0 < _error(layer) < math.inf]
    worst = [max(layer.tensors, key=layer.tensors.__getitem__) for layer in layers[:_SHOWN]]
    stored = {name_of(value): value for graph in plan.model.ir.graphs() for value in graph.initializers.values()}
    traced = _trace(plan, samples, set(worst) - stored.keys(), device)
    for name in stored.keys() & worst:
        traced.histograms[name] = Histogram.of(plan.variable(stored[name]).value)
    sqnrs = {name: round(item.sqnr_db, 1) for name, item in traced.error_sums.items() if item.noise}
    costs = Counter[str]()
    for layer in layers:
        costs.update(layer.tensors)
    total, configs, groups, hosts = sum(map(_error, layers)), configs_by_tensor(plan), plan.groups(), fusions(plan)
    shown = [
        _described(layer, total, name, configs[name], traced.histograms[name])
        | {"rounded_by": _quantizing_ops(plan, groups[configs[name].dominated_by], hosts)}
        for layer, name in zip(layers, worst, strict=False)
    ]
    weights = sum(layer.weights for layer in layers) / (total or 1)
    weighted = sum(bool(weight_indices(operation.node)) for operation in plan.operations.values())
    return {
        "sensitivity": {
            "samples": len(samples),
            "count": len(layers),
            "weights": weights,
            "layers": shown,
            "weighted": weighted,
        },
        "depth": _depth(plan, sqnrs),
        "tensors": tensor_table(plan, sqnrs, {name: _decibels(cost) for name, cost in costs.items() if cost}),
    }


def _described(
    layer: LayerError, total: float, tensor: str, config: TensorQuantizationConfig, histogram: Histogram
) -> dict[str, Any]:
    return {
        "name": layer.name,
        "op_type": layer.op_type,
        "share": _error(layer) / total,
        "weights": layer.weights / _error(layer),
        "sqnr_db": _decibels(_error(layer)),
        "tensor": tensor,
        "bits": config.policy.bits,
        "format": format_of(config.policy),
        "spread": spread_of(histogram, config),
    }


def _quantizing_ops(plan: Plan, group: list[Port], hosts: dict[ir.Node, ir.Node]) -> list[str]:
    """A tensor stays quantized for as long as any op that computes with its scale wants it so."""
    names = dict.fromkeys(name_of(hosts.get(port.node, port.node)) for port in group)
    return [name for name in names if plan.operations[name].is_active]


def _depth(plan: Plan, sqnrs: dict[str, float]) -> list[tuple[int, str, float]]:
    """Return the place, name and SQNR of each quantized op of the main graph, and of those that make its outputs."""
    hosts = set(fusions(plan).values())  # Their outputs never leave the kernel.
    return [
        (place, name_of(node), min(own))
        for place, node in enumerate(plan.model.ir.graph.all_nodes(), 1)
        if (node.name in plan.operations and node not in hosts)
        or any(value.is_graph_output() for value in node.outputs)
        if (own := [sqnrs[value.name] for value in node.outputs if value.name in sqnrs])
    ]


def _error(layer: LayerError) -> float:
    return layer.weights + layer.activations


def _decibels(error: float) -> float:
    return round(min(-10 * math.log10(error), SQNR_LIMIT_DB), 1)


@dataclass
class _Trace:
    error_sums: dict[str, ErrorSums] = field(default_factory=lambda: defaultdict(ErrorSums))
    histograms: dict[str, Histogram] = field(default_factory=lambda: defaultdict(Histogram))


@torch.no_grad()
def _trace(plan: Plan, samples: Samples, counted: Collection[str], device: torch.device | str) -> _Trace:
    """Compare the main graph's float tensors, and make a histogram of the activations named in `counted`."""
    executor, found = TorchExecutor(plan, device), _Trace()
    graph, kept = plan.model.ir.graph, dict[str, torch.Tensor]()
    limit = _MAX_KEPT_VALUES // max(graph.num_nodes(), 1)

    def floats(node: ir.Node, outputs: Sequence[Any]) -> list[tuple[str, torch.Tensor]]:
        made = zip(node.outputs, outputs, strict=False) if node.graph is graph else ()
        return [(name_of(value), tensor) for value, tensor in made if _holds_floats(tensor)]

    def in_float(batch: Batch, node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
        outputs = compute(inputs)
        kept.update((name, _subsample(batch.unmasked(tensor), limit)) for name, tensor in floats(node, outputs))
        for value, tensor in zip((*node.inputs, *node.outputs), (*inputs, *outputs), strict=False):
            if value is not None and value.name in counted and _stands_for(node, value) and _holds_floats(tensor):
                found.histograms[name_of(value)] += Histogram.of(batch.unmasked(tensor))
        return outputs

    def simulated(batch: Batch, node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
        outputs = executor.compute_quantized(node, inputs, compute)
        for name, tensor in floats(node, outputs):
            result = _subsample(batch.unmasked(tensor), limit)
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
    """A graph's input has no producer, so each of its consumers counts it, which leaves the shares as they are."""
    return value.producer() in (node, None)


def _holds_floats(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel() > 0


def _subsample(tensor: torch.Tensor, limit: int) -> torch.Tensor:
    """A stride that shares no factor with any axis visits every channel and position alike."""
    if tensor.numel() <= limit:
        return tensor
    stride = math.ceil(tensor.numel() / limit)
    while math.gcd(stride, tensor.numel()) > 1:
        stride += 1
    return tensor.flatten()[::stride].clone()
