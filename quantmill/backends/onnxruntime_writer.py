"""The forms of QDQ that ONNX Runtime fuses into its fastest kernels."""

from collections.abc import Sequence

import onnx_ir as ir
import torch

from quantmill.backends.qdq.activations import OPAQUE_COPY, absorbs
from quantmill.backends.qdq.containers import container, fits_float16
from quantmill.backends.qdq.parameters import Parameter
from quantmill.backends.qdq.writer import Writer
from quantmill.graph.editor import (
    attribute,
    constant_of,
    graph_of,
    input_at,
    is_op,
    only_consumer,
    operand,
    rank_of,
    retype,
    set_attributes,
    set_input,
    take_attribute,
)
from quantmill.graph.passes.fused_ops import CONTRIB
from quantmill.quantization import OperationQuantizationConfig, Plan, State
from quantmill.settings import Target


class OnnxRuntimeWriter(Writer):
    shares_dequantize = False

    def __init__(self, model: ir.Model, plan: Plan, target: Target) -> None:
        super().__init__(model, plan, target)
        self._dynamic_quantizers: dict[tuple[ir.Value, int], ir.Node] = {}
        self._ones: dict[int, ir.Value] = {}
        if target.integer_kernels:
            self.parameters.min_bits = 8  # There are no 4-bit integer kernels.

    def write(self, node: ir.Node) -> None:
        if self._computes_in_float(node):
            self._share_dequantized(node)
        super().write(node)

    def write_operation(self, node: ir.Node, operation: OperationQuantizationConfig) -> None:
        if is_op(node, "LSTM") and operation.reads_integers and operation.inputs[0].policy.dynamic:
            self._write_dynamic_lstm(node, operation)
            return
        if operation.inputs[0].policy.dynamic and operation.reads_integers:
            weight = self.parameters.encoded(node, _with_outputs_last(node, self.parameter(operation, 1)))
            self._write_matmul_integer(node, self._dynamic_quantizer(node).outputs, weight)
            return
        if node.name in self.in_float16 and _fits_nbits(operation):
            self._write_nbits(node, operation)
            return
        super().write_operation(node, operation)
        if self.target.integer_kernels and operation.reads_integers and _would_absorb_an_add(operation.node):
            node.op_type = "Gemm"
        elif operation.reads_integers and operation.inputs[0].may_be_dynamic and _has_float_bias(operation.node):
            self._write_static_matmul_integer(node)
        elif self.target.integer_kernels and is_op(node, "HardSigmoid"):
            self._write_hard_sigmoid(node, operation)
        elif self.target.integer_kernels and self._is_before_a_lone_relu(operation):
            for consumer in node.outputs[0].consumers():
                consumer.replace_input_with(0, self.editor.before(consumer, OPAQUE_COPY, [node.outputs[0]]))

    def write_parameter(self, node: ir.Node, index: int, operation: OperationQuantizationConfig) -> None:
        parameter, reads_integers = self.parameter(operation, index), operation.is_active and operation.reads_integers
        if node.op_type == "Gather":
            self.parameters.write_lookup(node, parameter)
        elif operation.is_active and parameter.config.policy.block_size is not None:
            # With the outputs last, the runtime fuses the DQ and the product into MatMulNBits.
            node.replace_input_with(index, self.parameters.dequantized(node, _with_outputs_last(node, parameter)))
        elif reads_integers and not (self.target.integer_kernels and _is_16_bit_product(operation)):
            weight = self.parameters.dequantized(node, parameter)
            if not self.target.integer_kernels and is_op(node, "Gemm", "MatMul"):
                weight = self.editor.before(node, OPAQUE_COPY, [weight])  # Fused, it would quantize its input.
            node.replace_input_with(index, weight)
        elif operand(operation.node, index).is_initializer():
            node.replace_input_with(index, self.parameters.expanded_on_load(node, parameter))

    def needs_own_qdq(self, operation: OperationQuantizationConfig) -> bool:
        if not operation.is_active:
            return super().needs_own_qdq(operation)
        # Quantization commutes with clipping, so an activation that cannot be absorbed may follow the DQ.
        (activation,) = operation.node.outputs[0].consumers()
        return not absorbs(operation.outputs[0], activation)

    def _computes_in_float(self, node: ir.Node) -> bool:
        return node.name in self.plan.reasons and not is_op(node, "Shape", "Size")

    def _share_dequantized(self, node: ir.Node) -> None:
        """The runtime repeats a DQ for each float consumer, and then fuses no Gelu or SiLU. A copy is cheaper."""
        for value in filter(None, node.inputs if self.target.integer_kernels else ()):
            if not is_op(value.producer(), "DequantizeLinear"):
                continue
            uses = [use for use in value.uses() if self._computes_in_float(use.node) and use.node.graph is node.graph]
            if len(uses) > 1:
                copy = self.editor.before(node, OPAQUE_COPY, [value])
                for consumer, index in uses:
                    consumer.replace_input_with(index, copy)

    def _is_before_a_lone_relu(self, operation: OperationQuantizationConfig) -> bool:
        """A product gets no integer kernel if a Relu or a Clip follows it, and no Q that does the same work."""
        consumer = only_consumer(operation.node.outputs[0])
        if consumer is None or not (is_op(operation.node, "Gemm", "MatMul") and is_op(consumer, "Clip", "Relu")):
            return False
        if not operation.reads_integers or operation.outputs[0].state is not State.FP32:
            return any(config.policy.block_size for config in operation.inputs)
        after = self.plan.variable(consumer.outputs[0]).dest_op_configs
        roots = {config.dominated_by if config and config.rounds else None for config in after}
        if len(roots) != 1 or (root := roots.pop()) is None or consumer.outputs[0].is_graph_output():
            return True
        return root.policy.dynamic or not absorbs(root, consumer)

    def _write_hard_sigmoid(self, node: ir.Node, operation: OperationQuantizationConfig) -> None:
        """It has no integer kernel, but an Add has: alpha goes into the DQ's scale, and the Q does the clipping."""
        alpha, beta, output = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5), operation.outputs[0]
        source = operand(node, 0).producer()
        fits = output.rounds and output.policy.bits == 8 and alpha > 0 and beta > 0 and absorbs(output, node)
        if source is None or not is_op(source, "DequantizeLinear") or not fits:
            return
        step = alpha * torch.tensor(constant_of(operand(source, 1)))
        if step > 1:  # The kernel sums in float32, and beta would drown.
            return
        editor, dtype = self.editor, container(output.policy)
        scale = editor.stored(f"{node.name}_scale", step)
        one, zero = (editor.stored(hint, torch.tensor(number), dtype) for hint, number in (("one", 1), ("zero", 0)))
        terms = [operand(source, 0), scale, operand(source, 2)], [one, editor.stored("beta", torch.tensor(beta)), zero]
        for index, inputs in enumerate(terms):
            set_input(node, index, editor.before(node, "DequantizeLinear", inputs))
        node.op_type = "Add"
        node.attributes.clear()

    def _write_nbits(self, node: ir.Node, operation: OperationQuantizationConfig) -> None:
        """Only some providers form this op from a DQ and a MatMul, so a file for GPUs and browsers names it."""
        parameter, bias = self.parameter(operation, 1), input_at(node, 2)
        policy, (values, scale) = parameter.config.policy, self.parameters.for_nbits(parameter)
        outputs, blocks, _ = values.const_value.shape.numpy()  # type: ignore[union-attr]
        node.attributes.clear()
        retype(node, "MatMulNBits", [operand(node, 0), values, scale], CONTRIB)
        size = policy.block_size or 0
        set_attributes(node, K=blocks * size, N=outputs, bits=container(policy).bitwidth, block_size=size)
        self.editor.model.opset_imports.setdefault(CONTRIB, 1)
        if bias is not None:
            self.in_float16.add(str(self.editor.append(node.outputs[0], "Add", [bias]).producer().name))  # type: ignore[union-attr]

    def _write_dynamic_lstm(self, node: ir.Node, operation: OperationQuantizationConfig) -> None:
        """The kernel wants the gates last, and a scale for each direction."""
        for index in (1, 2):
            parameter = self.parameter(operation, index)
            order = [(parameter.order or [0, 1, 2])[axis] for axis in (0, 2, 1)]
            parameter = parameter._replace(order=order)
            quantized, scale, _ = self.parameters.encoded(node, parameter)
            directions, gates = (parameter.variable.value.shape[axis] for axis in (order[0], order[2]))
            sizes = [directions] if parameter.config.policy.axis is None else [directions, gates]
            shape = self.editor.stored(f"{node.name}_shape", torch.tensor(sizes), ir.DataType.INT64)
            node.replace_input_with(index, quantized)
            set_input(node, 6 + 2 * index, self.editor.before(node, "Expand", [scale, shape]))
            dtype = container(parameter.config.policy, 8)
            set_input(node, 7 + 2 * index, self.editor.stored(f"{node.name}_zero_point", torch.zeros(sizes), dtype))
        take_attribute(node, "layout")
        node.domain, node.op_type, node.version = "com.microsoft", "DynamicQuantizeLSTM", None
        self.editor.model.opset_imports.setdefault(node.domain, 1)

    def _write_static_matmul_integer(self, matmul: ir.Node) -> None:
        """Replace a MatMul of two DQs. Only in this form does the runtime fuse the bias after it."""
        producers = [operand(matmul, index).producer() for index in (0, 1)]
        (quantized, scale, zero_point), weight = ([operand(dq, index) for index in range(3)] for dq in producers if dq)
        # The fusion needs a Mul of two scales, which the runtime would fold if it saw two constants.
        weight[1] = self.editor.before(matmul, "Mul", [scale, weight[1]])
        self._write_matmul_integer(matmul, [quantized, self._computed_one(matmul), zero_point], weight)

    def _computed_one(self, layer: ir.Node) -> ir.Value:
        """The runtime never folds a DQ, but repeats it for each consumer. So all but the first read one copy."""
        if (one := self._ones.get(id(layer.graph))) is None:
            parts = [self.editor.stored("one", torch.tensor(1), it) for it in (ir.DataType.UINT8, ir.DataType.FLOAT)]
            one = self.editor.before(layer, "DequantizeLinear", parts)
        elif is_op(one.producer(), "DequantizeLinear"):
            one = self.editor.before(layer, OPAQUE_COPY, [one])
        self._ones[id(layer.graph)] = one
        return one

    def _write_matmul_integer(self, layer: ir.Node, activation: Sequence[ir.Value], weight: Sequence[ir.Value]) -> None:
        """Each operand is its quantized values, scale and zero point."""
        editor, bias = self.editor, input_at(layer, 2)
        products = editor.before(layer, "MatMulInteger", [activation[0], weight[0], activation[2], weight[2]])
        steps = editor.before(layer, "Cast", [products], to=int(ir.DataType.FLOAT))
        result = editor.before(layer, "Mul", [steps, editor.before(layer, "Mul", [activation[1], weight[1]])])
        editor.absorb(layer, result if bias is None else editor.before(layer, "Add", [result, bias]))

    def _dynamic_quantizer(self, layer: ir.Node) -> ir.Node:
        value = operand(layer, 0)
        if (key := (value, id(layer.graph))) not in self._dynamic_quantizers:
            name = self.editor.names.fresh(f"{layer.name}_DynamicQuantizeLinear")
            node = self._dynamic_quantizers[key] = ir.node("DynamicQuantizeLinear", [value], num_outputs=3, name=name)
            for output, part in zip(node.outputs, ("codes", "scale", "zero_point"), strict=True):
                output.name = self.editor.names.fresh(f"{name}_{part}")
            graph_of(layer).insert_before(layer, node)
        return self._dynamic_quantizers[key]


def _with_outputs_last(node: ir.Node, parameter: Parameter) -> Parameter:
    if not take_attribute(node, "transB", 0):
        return parameter
    return parameter._replace(order=(parameter.order or [0, 1])[::-1])


def _fits_nbits(operation: OperationQuantizationConfig) -> bool:
    if not is_op(operation.node, "Gemm", "MatMul") or attribute(operation.node, "alpha", 1.0) != 1:
        return False
    root = operation.inputs[1].dominated_by
    is_plain = root.policy.symmetric and root.policy.signed and attribute(operation.node, "beta", 1.0) == 1
    return (
        root.rounds
        and root.policy.block_size in (16, 32, 64, 128, 256)
        and is_plain
        and fits_float16(root.encoding()[0].numpy())
    )


def _is_16_bit_product(operation: OperationQuantizationConfig) -> bool:
    """No kernel multiplies 16-bit inputs, and the one that the runtime would take quantizes them to 8 bits."""
    has_float_output = operation.outputs[0].state is State.FP32
    return is_op(operation.node, "Gemm", "MatMul") and operation.inputs[0].policy.bits > 8 and has_float_output


def _would_absorb_an_add(node: ir.Node) -> bool:
    """The runtime fuses a MatMul and an Add into a Gemm, which has no integer kernel with a float addend."""
    is_flat = is_op(node, "MatMul") and all(rank_of(operand(node, index)) == 2 for index in (0, 1))
    return is_flat and is_op(only_consumer(node.outputs[0]), "Add")


def _has_float_bias(node: ir.Node) -> bool:
    consumer = only_consumer(node.outputs[0])
    if consumer is None or not (is_op(node, "MatMul") and is_op(consumer, "Add") and rank_of(operand(node, 1)) == 2):
        return False
    return any(value is not None and value.is_initializer() and rank_of(value) == 1 for value in consumer.inputs)
