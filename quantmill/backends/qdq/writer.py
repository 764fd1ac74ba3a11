"""Writes each operation of a plan into a clone of its graph. The configs still point at the original nodes."""

import onnx_ir as ir

from quantmill.backends.qdq.activations import OPAQUE_COPY, ActivationWriter
from quantmill.backends.qdq.containers import fits_float16
from quantmill.backends.qdq.editor import ExportEditor
from quantmill.backends.qdq.parameters import Parameter, ParameterWriter
from quantmill.graph.analysis.operands import permutation, stored_weight, weight_indices
from quantmill.graph.editor import constant_of, is_op, operand, set_attributes
from quantmill.graph.nodes import name_of
from quantmill.quantization import OperationQuantizationConfig, Plan, State
from quantmill.settings import Target


class Writer:
    """Plain QDQ. A backend subclasses it where its runtime fuses another form better."""

    shares_dequantize = True  # Most runtimes fuse a Q only if it has a single DQ.
    quantizes_in_float16 = False  # Whether Q and DQ may have float16 scales. If not, integer ops keep float32 ports.

    def __init__(self, model: ir.Model, plan: Plan, target: Target) -> None:
        self.plan, self.target, self.editor = plan, target, ExportEditor(model)
        self.activations = ActivationWriter(self.editor, target.integer_kernels, self.shares_dequantize)
        self.parameters = ParameterWriter(self.editor)
        self.in_float16: set[str] = set()  # The names of the nodes that are to compute so.

    def float16_nodes(self) -> list[ir.Node]:
        """Once all is written, return the nodes to convert. A Q, a DQ or a copy follows the ops that it serves."""
        nodes = list(self.editor.model.graph.all_nodes())
        if not self.quantizes_in_float16:
            integer = {name for name, item in self.plan.operations.items() if _has_integer_activations(item)}
            return [node for node in nodes if node.name in self.in_float16 and node.name not in integer]
        chosen = {node for node in nodes if node.name in self.in_float16 or _can_follow(node, self.plan)}
        while misfits := {node for node in chosen if not chosen.issuperset(_tied_to(node, self.plan))}:
            chosen -= misfits
        return [node for node in nodes if node in chosen]

    def write(self, node: ir.Node) -> None:
        operation = self.plan.operations.get(name_of(node))
        if operation is None or not operation.reads_integers:  # Every file is also verified in ONNX Runtime.
            self.activations.shield_float_layer(node)
            self.activations.shield_chosen_axes(node)
        if operation is not None:
            self.write_operation(node, operation)
            if operation.reads_integers and _has_float_weight(operation):  # ONNX Runtime would quantize it.
                node.replace_input_with(0, self.editor.before(node, OPAQUE_COPY, [operand(node, 0)]))

    def write_operation(self, node: ir.Node, operation: OperationQuantizationConfig) -> None:
        for index, config in enumerate(operation.inputs):
            if config.state is State.FP32:
                continue
            if operand(operation.node, index).is_initializer() or index in weight_indices(operation.node):
                self.write_parameter(node, index, operation)
            else:
                self.activations.write_input(node, index, config)
        for value, config in zip(node.outputs, operation.outputs, strict=False):
            if config.rounds or (config.state is State.OVERLAPPED and self.needs_own_qdq(operation)):
                self.activations.write_output(value, config)

    def write_parameter(self, node: ir.Node, index: int, operation: OperationQuantizationConfig) -> None:
        if operand(operation.node, index).is_initializer():
            parameter = self.parameter(operation, index)
            node.replace_input_with(index, self.parameters.dequantized(node, parameter))
            if is_op(node, "Transpose"):  # Without a `perm` here, older versions of ONNX Runtime abort.
                set_attributes(node, perm=permutation(node, parameter.variable.value.ndim))

    def needs_own_qdq(self, operation: OperationQuantizationConfig) -> bool:
        """Whether an OVERLAPPED output needs a Q and a DQ, which change no value, to keep its op in integers."""
        return not operation.is_active and not stored_weight(operation.node.outputs[0])

    def parameter(self, operation: OperationQuantizationConfig, index: int) -> Parameter:
        value = operand(operation.node, index)
        variable, transpose = self.plan.variable(stored_weight(value) or value), value.producer()
        order = None if transpose is None else permutation(transpose, variable.value.ndim)
        return Parameter(variable, operation.inputs[index], order)


def _has_integer_activations(operation: OperationQuantizationConfig) -> bool:
    ports = (port for port in operation.ports() if port.config.state is not State.FP32)
    return any(not (port.value.is_initializer() or stored_weight(port.value)) for port in ports)


def _can_follow(node: ir.Node, plan: Plan) -> bool:
    """Whether the writer added the node, and any scale of it survives float16. That of a dead channel need not."""
    scale = constant_of(operand(node, 1)) if is_op(node, "DequantizeLinear", "QuantizeLinear") else None
    return node.name not in plan.platforms and (scale is None or fits_float16(scale))


def _tied_to(node: ir.Node, plan: Plan) -> list[ir.Node]:
    """A Cast between a DQ and its layer, or between a Q and its DQ, would keep the two from fusing."""
    before = [other for other in node.predecessors() if is_op(other, "DequantizeLinear")]
    if node.name in plan.platforms:
        return before if node.name in plan.operations else []
    quantizers = [other for other in node.predecessors() if is_op(other, "QuantizeLinear")]
    return [*before, *quantizers, *node.successors()]


def _has_float_weight(operation: OperationQuantizationConfig) -> bool:
    is_layer = is_op(operation.node, "Conv", "ConvTranspose", "Gemm") and 1 in weight_indices(operation.node)
    return is_layer and operation.inputs[1].state is State.FP32
