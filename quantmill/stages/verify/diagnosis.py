"""Where the error comes from, by simulation on a few samples: for the report, and for the warning of a poor result."""

import math
from collections import Counter
from typing import Any

import onnx_ir as ir
import torch

from quantmill.data import Samples
from quantmill.errors import first_line
from quantmill.findings import Findings
from quantmill.graph.analysis.operands import weight_indices
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan, Port, TensorQuantizationConfig
from quantmill.stages.attribution import LayerError, fusions, layer_errors
from quantmill.stages.calibration.histogram import Histogram
from quantmill.stages.sqnr import SQNR_LIMIT_DB
from quantmill.stages.verify.tensors import configs_by_tensor, format_of, spread_of, tensor_table
from quantmill.stages.verify.trace import trace

_SAMPLES = 8
_SHOWN = 6
_NAMED = 3


def diagnose(plan: Plan, samples: Samples, device: torch.device | str) -> Findings:
    """The file is made and measured by now, so a graph that defeats the analysis costs only the analysis."""
    try:
        return Findings(details=_analysed(plan, samples.some(_SAMPLES, seed=0), device))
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
    layers = [layer for layer in layer_errors(plan, samples, device) if 0 < _error(layer) < math.inf]
    worst = [max(layer.tensors, key=layer.tensors.__getitem__) for layer in layers[:_SHOWN]]
    stored = {name_of(value): value for graph in plan.model.ir.graphs() for value in graph.initializers.values()}
    traced = trace(plan, samples, set(worst) - stored.keys(), device)
    for name in stored.keys() & worst:
        traced.histograms[name] = Histogram.of(plan.variable(stored[name]).value)
    sqnrs = {name: round(item.sqnr_db, 1) for name, item in traced.error_sums.items() if item.noise}
    costs = Counter[str]()
    for layer in layers:
        costs.update(layer.tensors)
    total, configs, groups, hosts = sum(map(_error, layers)), configs_by_tensor(plan), plan.groups(), fusions(plan)
    shown = [
        _described(layer, total, name, configs[name], traced.histograms[name])
        | {"rounded_by": _rounders(plan, groups[configs[name].dominated_by], hosts)}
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


def _rounders(plan: Plan, group: list[Port], hosts: dict[ir.Node, ir.Node]) -> list[str]:
    """A tensor stays rounded for as long as any op that computes with its scale wants it so."""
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
