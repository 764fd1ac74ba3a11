"""Reads an exported chat model back as a `Plan`, to inspect and to simulate."""

from functools import partial
from pathlib import Path

import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.chat.float_graph import read_prompt_graph
from quantmill.chat.folder import ExportFolder
from quantmill.chat.packed import Packed
from quantmill.errors import InputError
from quantmill.executor.runner import GraphRunner
from quantmill.graph import PreparedModel
from quantmill.graph.editor import Editor, attribute, operand, retype
from quantmill.graph.nodes import name_of
from quantmill.graph.passes.dead_code import remove_dead_code
from quantmill.numerics import Policy
from quantmill.quantization import OperationQuantizationConfig, Plan, TensorQuantizationConfig
from quantmill.quantization.states import Platform

_IN_FLOAT = "only a chat model's weights are quantized"


def read_plan(path: Path) -> Plan:
    """Its weights are dequantized each time they are read. A tied table appears twice."""
    if (folder := ExportFolder.find(path)) is None:
        raise InputError(f"{path} has lost its model. Give the output_dir of a run, as it was written.")
    model = read_prompt_graph(folder.prompt_graph)
    constants = GraphRunner(model, torch.device("cpu"), lambda value: ops.to_torch(value.const_value))
    editor, operations = Editor(model), {}
    for node in [node for node in model.graph if node.op_type in ("MatMulNBits", "GatherBlockQuantized")]:
        is_embedding = node.op_type != "MatMulNBits"
        parts = [name_of(operand(node, index)) for index in (int(not is_embedding), 2, 3)]
        values, scales, zero_points = constants.run({}, parts)
        packed = Packed(values.reshape(*scales.shape, -1), scales, zero_points, attribute(node, "bits"))
        operations[name_of(node)] = _as_float_op(editor, node, packed, is_embedding)
    remove_dead_code(model)
    reasons = {name_of(node): _IN_FLOAT for node in model.graph.all_nodes() if name_of(node) not in operations}
    platforms = dict.fromkeys(reasons, Platform.FLOAT) | dict.fromkeys(operations, Platform.QUANTIZED)
    return Plan(PreparedModel(model, spares_memory=True), operations, platforms, reasons)


def _as_float_op(editor: Editor, node: ir.Node, packed: Packed, is_embedding: bool) -> OperationQuantizationConfig:
    form, (outputs, blocks) = packed.format, packed.scales.shape
    order = slice(None, None, 1 if is_embedding else -1)
    shape = ir.Shape([outputs, blocks * form.block_size][order])
    content = ir.LazyTensor(partial(_dequantized, packed, is_embedding), ir.DataType.FLOAT, shape)
    weight, data = editor.constant(f"{node.name}_weight", content), operand(node, int(is_embedding))
    node.attributes.clear()
    retype(node, "Gather" if is_embedding else "MatMul", [weight, data][order])
    policy = Policy(form.bits, signed=False, symmetric=False, axis=int(is_embedding), block_size=form.block_size)
    config = TensorQuantizationConfig(f"{node.name}:weight", policy)
    config.activate(*(it if is_embedding else it.T for it in (packed.scales, packed.unpacked_zero_points().float())))
    given, result = (TensorQuantizationConfig.in_float(f"{node.name}:{it}", _IN_FLOAT) for it in ("input", "output"))
    return OperationQuantizationConfig(node, [config, given][order], [result])


def _dequantized(packed: Packed, is_embedding: bool) -> ir.Tensor:
    weight = packed.dequantized()
    return ir.Tensor((weight.T if is_embedding else weight).contiguous().numpy())
