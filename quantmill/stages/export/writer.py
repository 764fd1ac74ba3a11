"""Writes each operation of a plan into a clone of its graph. The configs still point at the untouched nodes."""

import onnx_ir as ir

from quantmill.graph.analysis.operands import permutation, stored_weight, weight_indices
from quantmill.graph.editor import is_op, only_consumer, operand, rank_of, set_attributes, take_attribute
from quantmill.graph.nodes import name_of
from quantmill.quantization import OperationQuantizationConfig, Plan, State
from quantmill.settings import Target
from quantmill.stages.export.activations import ActivationWriter, absorbs
from quantmill.stages.export.editor import ExportEditor
from quantmill.stages.export.parameters import Parameter, ParameterWriter
from quantmill.stages.export.products import ProductWriter


class Writer:
    def __init__(self, model: ir.Model, plan: Plan, target: Target) -> None:
        self._plan, self._target = plan, target
        editor = ExportEditor(model)
        self._activations = ActivationWriter(editor, target)
        self.parameters = ParameterWriter(editor, target)
        self._products = ProductWriter(editor)

    def write(self, node: ir.Node) -> None:
        operation = self._plan.operations.get(name_of(node))
        if operation is None or not operation.reads_integers:
            self._activations.shield_float_layer(node)
            self._activations.shield_chosen_axes(node)
        if operation is None:
            return
        if operation.inputs[0].policy.dynamic:
            self._write_dynamic(node, operation)
            return
        for index, config in enumerate(operation.inputs):
            if config.state is not State.FP32:
                self._write_input(node, index, operation)
        for value, config in zip(node.outputs, operation.outputs, strict=False):
            if config.rounds or (config.state is State.OVERLAPPED and _needs_its_own_pair(operation, self._target)):
                self._activations.write_output(value, config)
        if self._target.fuses_in_onnxruntime and operation.reads_integers and _would_absorb_an_add(operation.node):
            node.op_type = "Gemm"
        elif operation.reads_integers and operation.inputs[0].may_be_dynamic and _has_float_bias(operation.node):
            self._products.write_static(node)
        elif self._target.fuses_in_onnxruntime and self._is_before_a_lone_relu(operation):
            self._activations.shield_from_relu(node)

    def _is_before_a_lone_relu(self, operation: OperationQuantizationConfig) -> bool:
        """Whether a product's kernel would be followed by a Relu or a Clip, and no Q that does the same work."""
        reader = only_consumer(operation.node.outputs[0])
        if reader is None or not (is_op(operation.node, "Gemm", "MatMul") and is_op(reader, "Clip", "Relu")):
            return False
        if not operation.reads_integers or operation.outputs[0].state is not State.FP32:
            return any(config.policy.block_size for config in operation.inputs)
        after = self._plan.variable(reader.outputs[0]).dest_op_configs
        roots = {config.dominated_by if config and config.rounds else None for config in after}
        if len(roots) != 1 or (root := roots.pop()) is None or reader.outputs[0].is_graph_output():
            return True
        return root.policy.dynamic or not absorbs(root, reader)

    def _write_input(self, node: ir.Node, index: int, operation: OperationQuantizationConfig) -> None:
        original = operand(operation.node, index)
        if not (original.is_initializer() or index in weight_indices(operation.node)):
            self._activations.write_input(node, index, operation.inputs[index])
        elif self._target.runtime == "onnxruntime" or self._is_tied_for_openvino(operation, original):
            self._write_for_kernel(node, index, operation)
        elif original.is_initializer():
            parameter = self._parameter(operation, index)
            node.replace_input_with(index, self.parameters.dequantized(node, parameter))
            if is_op(node, "Transpose"):  # Without a `perm` here, older versions of ONNX Runtime abort.
                set_attributes(node, perm=permutation(node, parameter.variable.value.ndim))

    def _is_tied_for_openvino(self, operation: OperationQuantizationConfig, weight: ir.Value) -> bool:
        """If a table's codes had a second DQ, OpenVINO would expand them and run the tied layer in float."""
        return self._target.runtime == "openvino" and is_op(operation.node, "Gather") and len(weight.uses()) > 1

    def _write_for_kernel(self, node: ir.Node, index: int, operation: OperationQuantizationConfig) -> None:
        """Give a parameter the form that ONNX Runtime is fastest with."""
        parameter = self._parameter(operation, index)
        if node.op_type == "Gather":
            self.parameters.write_lookup(node, parameter)
        elif operation.is_active and parameter.config.policy.block_size is not None:
            # With the outputs last, the runtime makes one MatMulNBits of the DQ and the product.
            node.replace_input_with(index, self.parameters.dequantized(node, _with_outputs_last(node, parameter)))
        elif operation.is_active and operation.reads_integers and not self._target.integer_kernels:
            weight = self.parameters.dequantized(node, parameter)
            node.replace_input_with(index, self._activations.shield_weight(node, weight))
        elif operation.is_active and operation.reads_integers and not _is_wide_product(operation):
            node.replace_input_with(index, self.parameters.dequantized(node, parameter))
        elif operand(operation.node, index).is_initializer():
            node.replace_input_with(index, self.parameters.expanded_on_load(node, parameter))

    def _write_dynamic(self, node: ir.Node, operation: OperationQuantizationConfig) -> None:
        parameter = _with_outputs_last(node, self._parameter(operation, 1))
        self._products.write_dynamic(node, self.parameters.encoded(node, parameter))

    def _parameter(self, operation: OperationQuantizationConfig, index: int) -> Parameter:
        value = operand(operation.node, index)
        variable, transpose = self._plan.variable(stored_weight(value) or value), value.producer()
        order = None if transpose is None else permutation(transpose, variable.value.ndim)
        return Parameter(variable, operation.inputs[index], order)


def _with_outputs_last(node: ir.Node, parameter: Parameter) -> Parameter:
    if not take_attribute(node, "transB", 0):
        return parameter
    return parameter._replace(order=(parameter.order or [0, 1])[::-1])


def _is_wide_product(operation: OperationQuantizationConfig) -> bool:
    """No kernel multiplies 16-bit inputs, and the one that the runtime would take rounds them to 8 bits."""
    has_float_output = operation.outputs[0].state is State.FP32
    return is_op(operation.node, "Gemm", "MatMul") and operation.inputs[0].policy.bits > 8 and has_float_output


def _would_absorb_an_add(node: ir.Node) -> bool:
    """The runtime makes one Gemm of a MatMul and an Add, which has no integer kernel with a float addend."""
    is_flat = is_op(node, "MatMul") and all(rank_of(operand(node, index)) == 2 for index in (0, 1))
    return is_flat and is_op(only_consumer(node.outputs[0]), "Add")


def _has_float_bias(node: ir.Node) -> bool:
    reader = only_consumer(node.outputs[0])
    if reader is None or not (is_op(node, "MatMul") and is_op(reader, "Add") and rank_of(operand(node, 1)) == 2):
        return False
    return any(value is not None and value.is_initializer() and rank_of(value) == 1 for value in reader.inputs)


def _needs_its_own_pair(operation: OperationQuantizationConfig, target: Target) -> bool:
    """Whether an OVERLAPPED output needs a Q and a DQ, which change no value, to keep its op in integers."""
    if not operation.is_active:
        return not operand(operation.node, 0).is_initializer()
    # Rounding commutes with clipping, so an activation that cannot be absorbed may follow a rounded value.
    (activation,) = operation.node.outputs[0].consumers()
    return target.runtime == "onnxruntime" and not absorbs(operation.outputs[0], activation)
