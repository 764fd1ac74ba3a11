"""The share of a model's multiply-adds that its runtime puts on integer kernels."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from quantmill.backends import Backend, Kernel
from quantmill.findings import Findings, some_of
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan
from quantmill.stages.verify.multiply_adds import weight_count
from quantmill.stages.verify.work import Work


def check_kernels(plan: Plan, backend: Backend, exported: Path, feed: Mapping[str, Any], work: Work) -> Findings:
    if not plan.operations:
        return Findings()
    if (counted := backend.count_kernels(exported, feed)) is None:
        return backend.placement(plan, exported, feed)
    (kernels, fused), runtime = counted, backend.version()
    planned = [name for name, operation in plan.operations.items() if backend.expects_integer_kernel(operation)]
    in_integers = sum(kernel.multiply_adds for kernel in kernels if kernel.is_integer)
    share, is_estimate = _integer_share(plan, work, in_integers, set(planned))
    findings = Findings({"integer_layers": fused, "integer_share": share})
    estimate = " That includes an estimate for branches which the profiled sample did not take." * is_estimate
    findings.notes.append(f"{runtime} ran {share:.1f}% of the multiply-adds on integer kernels.{estimate}")
    if fused < len(planned):
        in_float = {part for kernel in kernels if not kernel.is_integer for part in _node_names(kernel)}
        named = [name for name in planned if name in in_float]
        findings.warnings.append(
            f"{runtime} runs {len(planned) - fused} of the {len(planned)} quantized layers in float, which costs speed"
            f"{f': {some_of(named)}' if named else ''}."
        )
    return findings


def _node_names(kernel: Kernel) -> list[str]:
    """Runtimes name a fused kernel after the nodes in it."""
    name = kernel.name.removeprefix("fused ").partition("/MatMulAddFusion")[0]
    return [name, *name.split(",")]


def _integer_share(plan: Plan, work: Work, ran_in_integers: int, planned: Collection[str]) -> tuple[float, bool]:
    """Return the percentage, and whether any of it is estimated.

    `work` is counted on the float graph, so whatever a runtime fuses or hides counts as float. `ran_in_integers`
    comes from its profile of the same sample. Layers in a subgraph that the sample skips get the average work per
    weight, and are integer if `planned`.
    """
    graph = plan.model.ir.graph
    weights = {node: weight_count(node) for node in graph.all_nodes()}
    counted = [node for node in work if work[node] and weights[node]]
    per_weight = sum(work[node] for node in counted) / sum(weights[node] for node in counted) if counted else 1
    skipped = [node for node, count in weights.items() if count and node not in work and node.graph is not graph]
    total = sum(work.values()) + per_weight * sum(weights[node] for node in skipped)
    integer = ran_in_integers + per_weight * sum(weights[node] for node in skipped if name_of(node) in planned)
    return 100 * min(integer / max(total, 1), 1), bool(skipped)
