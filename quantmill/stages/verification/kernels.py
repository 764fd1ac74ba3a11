"""What ONNX Runtime makes of a file: the graph that it really runs."""

import tempfile
from pathlib import Path

import onnx_ir as ir

from quantmill.graph.operands import activation_indices, weight_indices
from quantmill.graph.walking import name_of
from quantmill.quantization import Plan, State
from quantmill.runtime import open_session, session_options
from quantmill.stages.verification.findings import Findings

_INTEGER_LAYERS = {"QLinearConv", "QLinearMatMul", "QGemm", "MatMulInteger", "MatMulIntegerToFloat", "ConvInteger"}


def optimized_op_types(model: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        options = session_options()
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        options.add_session_config_entry("session.disable_prepacking", "1")
        open_session(model, options)
        return [node.op_type for node in ir.load(options.optimized_model_filepath).graph.all_nodes()]


def check_kernels(plan: Plan, exported: Path) -> Findings:
    planned = sum(_is_integer_layer(plan, node) for node in plan.model.ir.graph.all_nodes())
    fused = sum(op_type in _INTEGER_LAYERS for op_type in optimized_op_types(exported))
    findings = Findings({"integer_layers": fused})
    if fused < planned:
        findings.warnings.append(
            f"ONNX Runtime runs {planned - fused} of the {planned} quantized layers in float, which costs speed."
        )
    return findings


def _is_integer_layer(plan: Plan, node: ir.Node) -> bool:
    operation = plan.operations.get(name_of(node))
    if operation is None or not weight_indices(node):
        return False
    return any(operation.inputs[index].state is not State.FP32 for index in activation_indices(node))
