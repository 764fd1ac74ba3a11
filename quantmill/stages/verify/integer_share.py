"""The share of a model's multiply-adds that a runtime puts on integer kernels."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from quantmill.executor import TorchExecutor
from quantmill.executor.runner import Compute
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan
from quantmill.stages.hooks import repeatable
from quantmill.stages.verify.multiply_adds import multiply_adds, weight_count


def integer_share(
    plan: Plan, feed: Mapping[str, Any], ran_in_integers: int, planned: Collection[str]
) -> tuple[float, bool]:
    """Return the percentage, and whether any of it is estimated.

    The total is counted on the float graph, so whatever a runtime fuses or hides counts as float. `ran_in_integers`
    comes from its profile of `feed`. Layers in a subgraph that `feed` skips get the average work per weight, and are
    integer if `planned`.
    """
    work = _work_by_node(plan, feed)
    graph = plan.model.ir.graph
    weights = {node: weight_count(node) for node in graph.all_nodes()}
    counted = [node for node in work if work[node] and weights[node]]
    per_weight = sum(work[node] for node in counted) / sum(weights[node] for node in counted) if counted else 1
    skipped = [node for node, count in weights.items() if count and node not in work and node.graph is not graph]
    total = sum(work.values()) + per_weight * sum(weights[node] for node in skipped)
    integer = ran_in_integers + per_weight * sum(weights[node] for node in skipped if name_of(node) in planned)
    return 100 * min(integer / max(total, 1), 1), bool(skipped)


def _work_by_node(plan: Plan, feed: Mapping[str, Any]) -> Counter[ir.Node]:
    """Every node that ran has an entry."""
    work = Counter[ir.Node]()

    def count(node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
        outputs = compute(inputs)
        work[node] += multiply_adds(node, inputs, outputs)
        return outputs

    with torch.no_grad(), repeatable("cpu"):
        TorchExecutor(plan.model).run_through(count, feed)
    return work
