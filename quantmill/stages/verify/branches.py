"""Subgraphs with layers that no sample reaches: the other branch of an If, or a Loop that never turns."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.data import Samples, Split
from quantmill.data.source import counted
from quantmill.executor import TorchExecutor
from quantmill.executor.runner import Compute
from quantmill.findings import Findings, some_of
from quantmill.graph import PreparedModel
from quantmill.graph.editor import is_op, operand
from quantmill.graph.nodes import name_of, subgraphs
from quantmill.stages.rng import repeatable
from quantmill.stages.verify.multiply_adds import weight_count

Branches = dict[ir.Graph, tuple[ir.Node, str]]  # Each subgraph's node, and its attribute there.


def uncalibrated_branches(model: PreparedModel, calibration: Samples) -> Findings:
    return _warning(
        _unreached(model, _branches(model), calibration, "cpu"),
        "No calibration sample reached {}. Activations there have no calibrated range, so layers that need one stay "
        "in float. Add samples that go that way to data.path, or export each branch as a model of its own.",
    )


def unverified_branches(model: PreparedModel, data: Split, device: torch.device | str) -> Findings:
    """Those that calibration missed too have their warning already."""
    unverified = _unreached(model, _branches(model), data.verify, device)
    uncalibrated = _unreached(model, unverified, data.calibration, device)
    return _warning(
        {graph: place for graph, place in unverified.items() if graph not in uncalibrated},
        "No verification sample reached {}, so the metrics say nothing about it. Give samples that go that way in "
        "eval.path.",
    )


def _branches(model: PreparedModel) -> Branches:
    def inside(graph: ir.Graph) -> Iterator[tuple[ir.Graph, tuple[ir.Node, str]]]:
        for node in graph:
            for name, subgraph in subgraphs(node).items():
                # The nodes of a subgraph that falls back to ONNX Runtime are not seen to run.
                if _layer_count(subgraph) and ops.is_native(node, model.ir.opset_imports):
                    yield subgraph, (node, name)
                    yield from inside(subgraph)

    return dict(inside(model.ir.graph))


def _unreached(model: PreparedModel, branches: Branches, samples: Samples, device: torch.device | str) -> Branches:
    """An If of the main graph is decided by its condition alone, which saves running its branches."""
    left, executor = dict(branches), TorchExecutor(model, device)

    def note(node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
        if node.graph in left:
            del left[node.graph]
        return compute(inputs)

    with torch.no_grad(), repeatable(device):
        for batch in samples.batches() if left else ():
            nodes = {node for node, _ in left.values() if node.graph not in left}
            conditions = {node: name_of(operand(node, 0)) for node in nodes if is_op(node, "If")}
            if len(conditions) == len(nodes) and all(node.graph is model.ir.graph for node in nodes):
                values = executor.run_through(note, batch.inputs, list(conditions.values()))
                taken = [
                    subgraphs(node)["then_branch" if values[name] else "else_branch"]
                    for node, name in conditions.items()
                ]
                if not any(graph in left for graph in taken):
                    continue
            executor.run_through(note, batch.inputs)
            if not left:
                break
    return left


def _warning(branches: Branches, text: str) -> Findings:
    places = [_describe(graph, node, name) for graph, (node, name) in branches.items() if node.graph not in branches]
    return Findings(warnings=[text.format(some_of(places))] if places else [])


def _describe(graph: ir.Graph, node: ir.Node, attribute: str) -> str:
    side = "true" if attribute == "then_branch" else "false"
    condition = f", taken when '{operand(node, 0).name}' is {side}" if is_op(node, "If") else ""
    layers = counted(_layer_count(graph), "layer")
    return f"the {attribute} of the {node.op_type} node '{node.name}' ({layers}{condition})"


def _layer_count(graph: ir.Graph) -> int:
    return sum(weight_count(node) > 0 for node in graph.all_nodes())
