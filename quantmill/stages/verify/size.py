"""The size and versions of the file, and the layers that did not shrink or do not compute in integers."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import onnx_ir as ir

from quantmill.backends import Backend
from quantmill.backends.qdq.versions import oldest_onnxruntime
from quantmill.findings import Findings, some_of
from quantmill.graph import SourceModel
from quantmill.graph.analysis.operands import activation_indices, layer_weight_count, weight_indices
from quantmill.graph.io.reader import read_model
from quantmill.graph.io.validation import external_files, read_proto
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan, Platform, State
from quantmill.stages.dispatch.selection import UNFUSED_ADVICE, fused_weight_count

_MEGABYTE = 1e6
_MIN_LISTED_WEIGHT = 1024
_MAX_NAMED = 12
_MIN_SIZE_RATIO = 1.1


def measure_size(plan: Plan, source: SourceModel, exported: Path) -> Findings:
    float_size, size = _bytes_with_external_data(source.path), _bytes_with_external_data(exported)
    metrics = {"float_size_mb": float_size / _MEGABYTE, "size_mb": size / _MEGABYTE, "size_ratio": float_size / size}
    by_reason = defaultdict(list)
    for node in plan.model.ir.graph.all_nodes():
        if reason := _why_float(plan, node):
            by_reason[reason].append(name_of(node))
    notes = [f"In float, as {reason}: {some_of(names)}." for reason, names in by_reason.items()]
    findings = Findings(metrics, notes=notes, details={"ops": _census(plan, by_reason)})
    model = read_model(exported)
    if fused := _fused_warning(plan):
        findings.warnings.append(fused)
    elif float_size < _MIN_SIZE_RATIO * size:
        findings.warnings.append(_no_smaller(model, size, float_size))
    return Findings.merged(findings, _versions(model))


def _fused_warning(plan: Plan) -> str | None:
    nodes = list(plan.model.ir.graph.all_nodes())
    if not (fused := sum(map(fused_weight_count, nodes))):
        return None
    share = fused / (fused + sum(map(layer_weight_count, nodes)))
    op_types = ", ".join(sorted({node.op_type for node in nodes if fused_weight_count(node)}))
    return f"{share:.0%} of the weights stay in float, in fused com.microsoft ops ({op_types}). {UNFUSED_ADVICE}"


def _no_smaller(model: ir.Model, size: int, float_size: int) -> str:
    graphs = model.graph, *model.graph.subgraphs()
    tensors = [value.const_value for graph in graphs for value in graph.initializers.values()]
    in_float = sum(
        tensor.nbytes
        for tensor in tensors
        if tensor is not None and tensor.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE) and tensor.shape.rank() > 1
    )
    if in_float > size / 2:
        cause = (
            f"{in_float / size:.0%} of it is tensors that stay in float; the report gives the reason for each layer."
        )
    else:
        room = "more room than" if size > float_size else "most of the room that"
        cause = f"The added nodes and scales take {room} the quantized weights save."
    return (
        f"The quantized file is {'larger' if size > float_size else 'hardly smaller'} than float: {size:,} bytes "
        f"against {float_size:,}. {cause} Keep the float model if size is what you need."
    )


def _census(plan: Plan, layers_in_float: dict[str, list[str]]) -> dict[str, Any]:
    """Count the ops by platform, and those in float by reason: first the reasons that keep layers there."""
    op_types = {name_of(node): node.op_type for node in plan.model.ir.graph.all_nodes()}
    by_reason = {reason: dict.fromkeys(names) for reason, names in layers_in_float.items()}
    for name, reason in plan.reasons.items():
        if plan.platforms[name] is Platform.FLOAT:
            by_reason.setdefault(reason, {})[name] = None
    groups = [
        {
            "reason": reason,
            "layers": len(layers_in_float.get(reason, ())),
            "op_types": Counter(op_types[name] for name in names).most_common(),
            "count": len(names),
            "names": list(names)[:_MAX_NAMED],
        }
        for reason, names in by_reason.items()
    ]
    counts = Counter(plan.platforms.values())
    return {"counts": {platform.value: counts[platform] for platform in Platform}, "in_float": groups}


def _versions(model: ir.Model) -> Findings:
    opset, oldest = model.opset_imports[""], oldest_onnxruntime(model)
    needs = "an ONNX Runtime that supports those" if oldest is None else f"ONNX Runtime {oldest} or newer"
    note = f"The file has opset {opset} and IR version {model.ir_version}, and needs {needs}."
    return Findings({"opset": opset, "ir_version": model.ir_version}, notes=[note])


def _bytes_with_external_data(model: Path) -> int:
    return sum(file.stat().st_size for file in (model, *external_files(read_proto(model), model)))


def _why_float(plan: Plan, node: ir.Node) -> str | None:
    """Only nodes that hold weights are worth a note; `encodings.json` has the reason for every other."""
    operation = plan.operations.get(name_of(node))
    if plan.platforms[name_of(node)] is Platform.FLOAT16:
        return None
    if operation is None:
        return plan.reasons[name_of(node)] if weight_indices(node) or _holds_a_large_matrix(node) else None
    if Backend.expects_integer_kernel(operation):
        return None
    inputs = [operation.inputs[index] for index in activation_indices(node)[:1] if weight_indices(node)]
    is_small = any(operation.inputs[index].state is not State.FP32 for index in weight_indices(node))
    aside = " (weights are still stored small)" if is_small else ""
    return next((f"{config.reason}{aside}" for config in inputs if config.state is State.FP32), None)


def _holds_a_large_matrix(node: ir.Node) -> bool:
    tensors = [value.const_value for value in node.inputs if value is not None and value.const_value is not None]
    return any(
        tensor.dtype.is_floating_point() and tensor.shape.rank() > 1 and tensor.size >= _MIN_LISTED_WEIGHT
        for tensor in tensors
    )
