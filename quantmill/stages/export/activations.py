"""Q and DQ around activations."""

import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.graph.operands import activation_bounds
from quantmill.graph.walking import name_of
from quantmill.quantization import State, TensorQuantizationConfig
from quantmill.stages.export.containers import container
from quantmill.stages.export.editor import Editor

Config = TensorQuantizationConfig

# ONNX Runtime rounds the float weight of these itself, when they stand between a DQ and a Q.
_REQUANTIZED = {"Conv", "ConvTranspose", "Gemm"}


class ActivationWriter:
    def __init__(self, editor: Editor, integer_kernels: bool) -> None:
        self._editor = editor
        self._integer_kernels = integer_kernels
        self._codes_at_source: dict[ir.Value, ir.Value] = {}  # By the dequantized value that readers see.
        self._codes_at_reader: dict[tuple[ir.Value, Config, int], ir.Value] = {}

    def write_input(self, node: ir.Node, index: int, config: Config) -> None:
        value = node.inputs[index]
        assert value is not None
        if config.rounds:
            key = value, config.dominated_by, id(node.graph)
            if key not in self._codes_at_reader:
                self._codes_at_reader[key] = self._quantize(node, value, config)
            node.replace_input_with(index, self._dequantize(node, self._codes_at_reader[key], config))
        elif config.state is State.OVERLAPPED and value in self._codes_at_source and value.graph is not node.graph:
            # A kernel fuses only with a DQ in its own body.
            node.replace_input_with(index, self._dequantize(node, self._codes_at_source[value], config))

    def write_output(self, value: ir.Value, config: Config) -> None:
        def round_trip(anchor: ir.Node, raw: ir.Value) -> ir.Value:
            codes = self._quantize(anchor, raw, config)
            result = self._dequantize(anchor, codes, config)
            self._codes_at_source[result] = codes
            return result

        self._editor.rewrite_output(value, round_trip)

    def shield_float_layer(self, node: ir.Node) -> None:
        """Hide a DQ from a layer that must stay in float."""
        value = source = node.inputs[0] if node.op_type in _REQUANTIZED else None
        while source is not None and (producer := source.producer()) is not None and ops.is_passive(producer):
            source = producer.inputs[0]
        if value is not None and source in self._codes_at_source:
            node.replace_input_with(0, self._opaque(node, value))

    def _opaque(self, anchor: ir.Node, value: ir.Value) -> ir.Value:
        """A Sum of one input is a copy that the runtime's optimizer neither removes nor looks through."""
        return self._editor.before(anchor, "Sum", value)

    def _quantize(self, anchor: ir.Node, value: ir.Value, config: Config) -> ir.Value:
        policy, hint = config.policy, name_of(value)
        if policy.qmax - policy.qmin + 1 < 2 ** container(policy).bitwidth:
            low, high = (self._editor.constant(f"{hint}_bound", bound) for bound in _extremes(config))
            value = self._editor.before(anchor, "Clip", value, low, high)
        if not self._integer_kernels or policy.bits <= 4:
            # Seeing the Q, the runtime would round the float bias before it, and fail on a Clip before a 4-bit one.
            value = self._opaque(anchor, value)
        return self._editor.before(anchor, "QuantizeLinear", value, *self._encoding(hint, config))

    def _dequantize(self, anchor: ir.Node, codes: ir.Value, config: Config) -> ir.Value:
        return self._editor.before(anchor, "DequantizeLinear", codes, *self._encoding(name_of(codes), config))

    def _encoding(self, hint: str, config: Config) -> tuple[ir.Value, ir.Value]:
        scale, offset = config.encoding()
        zero_point = self._editor.constant(f"{hint}_zero_point", offset, container(config.policy))
        return self._editor.constant(f"{hint}_scale", scale), zero_point


def absorbs(config: Config, activation: ir.Node) -> bool:
    """Whether the Q's own saturation does all that a Relu or a Clip before it would."""
    lower, upper = activation_bounds(activation)
    low, high = _extremes(config)
    return bool(low >= lower and high <= upper)


def _extremes(config: Config) -> tuple[torch.Tensor, torch.Tensor]:
    scale, offset = config.encoding()
    return (config.policy.qmin - offset) * scale, (config.policy.qmax - offset) * scale
