"""Q and DQ around activations."""

import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.backends.qdq.containers import container
from quantmill.backends.qdq.editor import ExportEditor
from quantmill.graph.analysis.integer_kernels import breaks_integer_pool
from quantmill.graph.analysis.operands import activation_bounds
from quantmill.graph.editor import is_op, operand
from quantmill.numerics import NumberFormat
from quantmill.quantization import State, TensorQuantizationConfig

Config = TensorQuantizationConfig
Step = tuple[str, list[ir.Value]]  # An op, and its inputs after the first.

# ONNX Runtime quantizes the float weight of these itself, when they stand between a DQ and a Q.
_REQUANTIZED = {"Conv", "ConvTranspose", "Gemm"}
# With one input this is a copy, which the runtime's optimizer neither removes nor looks through.
OPAQUE_COPY = "Sum"


class ActivationWriter:
    def __init__(self, editor: ExportEditor, integer_kernels: bool, shares_dequantize: bool) -> None:
        self._editor, self._integer_kernels, self._shares_dequantize = editor, integer_kernels, shares_dequantize
        self._dequantized: set[ir.Value] = set()  # The values that were quantized at their producer.
        self._quantized_at_consumer: dict[tuple[ir.Value, Config, int], ir.Value] = {}

    def write_input(self, node: ir.Node, index: int, config: Config) -> None:
        value = operand(node, index)
        if config.rounds:
            key = value, config.dominated_by, id(node.graph)
            if key not in self._quantized_at_consumer:
                for op_type, others in self._quantizing(config, value):
                    value = self._editor.before(node, op_type, [value, *others])
                self._quantized_at_consumer[key] = value
            quantized = self._quantized_at_consumer[key]
            if self._shares_dequantize and quantized.uses():
                node.replace_input_with(index, quantized.consumers()[0].outputs[0])
                return
        elif config.state is State.OVERLAPPED and value in self._dequantized and value.graph is not node.graph:
            quantized = operand(value.producer(), 0)  # type: ignore[arg-type]  # A kernel needs a DQ in its subgraph.
        else:
            return
        inputs = [quantized, *self._encoding(config)]
        node.replace_input_with(index, self._editor.before(node, "DequantizeLinear", inputs))

    def write_output(self, value: ir.Value, config: Config) -> None:
        steps = [*self._quantizing(config, value), ("DequantizeLinear", self._encoding(config))]
        for op_type, others in steps:
            result = self._editor.append(value, op_type, others)
            value.type = value.shape = None
            value = result
        self._dequantized.add(value)

    def shield_float_layer(self, node: ir.Node) -> None:
        """Hide a DQ from a layer, or a pool, that must stay in float."""
        value = source = node.inputs[0] if node.op_type in _REQUANTIZED or breaks_integer_pool(node) else None
        while source is not None and (producer := source.producer()) is not None and ops.is_passive(producer):
            source = producer.inputs[0]
        if value is not None and source in self._dequantized:
            node.replace_input_with(0, self._editor.before(node, OPAQUE_COPY, [value]))

    def shield_chosen_axes(self, node: ir.Node) -> None:
        """The runtime moves its channels-last kernels' Transposes through a Resize or Pad, and overlooks `axes`."""
        has_axes = "axes" in node.attributes if is_op(node, "Resize") else is_op(node, "Pad") and len(node.inputs) > 3
        if has_axes and operand(node, 0).dtype == ir.DataType.FLOAT:
            node.replace_input_with(0, self._editor.before(node, "Einsum", [operand(node, 0)], equation="...->..."))

    def _quantizing(self, config: Config, value: ir.Value) -> list[Step]:
        policy, steps = config.policy, list[Step]()
        if policy.qmax - policy.qmin + 1 < 2 ** container(policy).bitwidth:
            steps.append(("Clip", [self._editor.stored(f"{config.id}_bound", bound) for bound in _extremes(config)]))
        if not self._integer_kernels or policy.bits <= 4:
            # Seeing the Q, the runtime would quantize the float bias before it, and fail on a Clip before a 4-bit one.
            steps.append((OPAQUE_COPY, []))
        elif policy.format is not NumberFormat.INTEGER and _may_end_in_a_relu(value):
            steps.append((OPAQUE_COPY, []))  # The runtime takes float8 for unsigned, and would drop the Relu.
        elif self._follows_a_float_max_pool(value):
            steps.append((OPAQUE_COPY, []))
        return [*steps, ("QuantizeLinear", self._encoding(config))]

    def _follows_a_float_max_pool(self, value: ir.Value) -> bool:
        """The runtime would move the Q before it, onto a channels-first integer kernel that is 30 times slower."""
        has_pool = False
        while (producer := value.producer()) is not None and ops.is_passive(producer):
            has_pool, value = has_pool or is_op(producer, "MaxPool"), operand(producer, 0)
        return has_pool and not is_op(producer, "DequantizeLinear")

    def _encoding(self, config: Config) -> list[ir.Value]:
        (scale, zero_point), hint = config.encoding(), config.dominated_by.id
        stored = self._editor.stored(f"{hint}_zero_point", zero_point, container(config.policy))
        return [self._editor.stored(f"{hint}_scale", scale), stored]


def _may_end_in_a_relu(value: ir.Value) -> bool:
    """The runtime moves a Q up through the ops that only move values."""
    while (producer := value.producer()) is not None and ops.is_passive(producer):
        value = operand(producer, 0)
    return is_op(value.producer(), "Clip", "Relu")


def absorbs(config: Config, activation: ir.Node) -> bool:
    """Whether the Q's own saturation does all that a Relu or a Clip before it would."""
    lower, upper = activation_bounds(activation)
    low, high = _extremes(config)
    return bool(low >= lower and high <= upper)


def _extremes(config: Config) -> tuple[torch.Tensor, torch.Tensor]:
    scale, zero_point = config.encoding()
    return (config.policy.qmin - zero_point) * scale, (config.policy.qmax - zero_point) * scale
