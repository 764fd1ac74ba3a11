"""From a plan to a QDQ model."""

from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from quantmill.graph import clone_model, convert_opset, save_onnx
from quantmill.graph.operands import activation_indices, stored_weight, weight_indices
from quantmill.graph.walking import name_of
from quantmill.progress import track
from quantmill.quantization import OperationQuantizationConfig, Plan, State
from quantmill.settings import Target
from quantmill.stages.export.activations import ActivationWriter, absorbs
from quantmill.stages.export.containers import opset_for, why_not_exportable
from quantmill.stages.export.editor import Editor
from quantmill.stages.export.parameters import ParameterWriter

MODEL_FILE = "model.onnx"


@torch.no_grad()
def export(plan: Plan, target: Target, folder: Path) -> None:
    """Write `model.onnx` and `encodings.json` into `folder`."""
    _require_exportable(plan)
    model = clone_model(plan.model.ir)
    convert_opset(model, max(opset_for(root.policy) for root in plan.groups()))
    writer = _Writer(model, plan, target)
    nodes = list(model.graph.all_nodes())
    for node in track(nodes, "Exporting", len(nodes)):
        writer.write(node)
    RemoveUnusedNodesPass()(model)
    save_onnx(model, folder / MODEL_FILE)
    plan.write_encodings(folder)


def _require_exportable(plan: Plan) -> None:
    for _, value, config in plan.ports():
        if config.state is State.INITIAL:
            raise ValueError(f"{config.id} has no scale. Calibrate the plan before exporting it.")
        if config.rounds and (reason := why_not_exportable(config.policy, value.is_initializer())):
            raise ValueError(f"{config.id} cannot be exported: {reason}.")


class _Writer:
    """Edits `model`, a clone of the plan's. Each operation's config still points at the untouched node."""

    def __init__(self, model: ir.Model, plan: Plan, target: Target) -> None:
        self._plan, self._target = plan, target
        self._editor = Editor(model)
        self._activations = ActivationWriter(self._editor, target.integer_kernels)
        self._parameters = ParameterWriter(self._editor, target.integer_kernels)

    def write(self, node: ir.Node) -> None:
        operation = self._plan.operations.get(name_of(node))
        if operation is None or not _reads_integers(operation):
            self._activations.shield_float_layer(node)
        if operation is None:
            return
        for index in range(len(operation.inputs)):
            self._write_input(node, index, operation)
        for value, config in zip(node.outputs, operation.outputs, strict=False):
            if config.rounds or (config.state is State.OVERLAPPED and self._needs_its_own_pair(operation)):
                self._activations.write_output(value, config)

    def _write_input(self, node: ir.Node, index: int, operation: OperationQuantizationConfig) -> None:
        original, config = operation.node.inputs[index], operation.inputs[index]
        if original is None:
            return
        is_weight = index in weight_indices(operation.node)
        if not (is_weight or original.is_initializer()):
            self._activations.write_input(node, index, config)
            return
        variable = self._plan.variable((stored_weight(original) if is_weight else None) or original)
        if config.state is State.FP32:
            if variable.name in self._plan.tuned:
                node.replace_input_with(index, self._editor.constant(f"{variable.name}_tuned", variable.value))
        elif is_weight and node.op_type == "Gather":
            self._parameters.write_lookup(node, variable, config)
        elif _reads_integers(operation) or not self._target.integer_kernels:
            node.replace_input_with(index, self._parameters.dequantized(node, variable, config, original.producer()))
        elif original.is_initializer():
            node.replace_input_with(index, self._parameters.expanded_on_load(node, variable, config))

    def _needs_its_own_pair(self, operation: OperationQuantizationConfig) -> bool:
        """Whether an OVERLAPPED output needs a Q and a DQ, which change no value, to keep its op in integers."""
        if not operation.is_active:
            return not operation.ports()[0].value.is_initializer()
        # Rounding commutes with clipping, so an activation that cannot be absorbed may follow a rounded value.
        (activation,) = operation.node.outputs[0].consumers()
        return not absorbs(operation.outputs[0], activation)


def _reads_integers(operation: OperationQuantizationConfig) -> bool:
    return any(operation.inputs[index].state is not State.FP32 for index in activation_indices(operation.node))
