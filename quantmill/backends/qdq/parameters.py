"""Weights and biases, stored as integers, and the nodes that dequantize them."""

from typing import NamedTuple

import onnx_ir as ir
import torch

from quantmill.backends.qdq import nbits
from quantmill.backends.qdq.containers import container
from quantmill.backends.qdq.editor import ExportEditor
from quantmill.graph.editor import operand
from quantmill.graph.nodes import name_of
from quantmill.numerics import along, quantize
from quantmill.quantization import QuantableVariable, TensorQuantizationConfig

_FLOAT = int(ir.DataType.FLOAT)


class Parameter(NamedTuple):
    variable: QuantableVariable
    config: TensorQuantizationConfig
    order: list[int] | None = None  # The permutation in which its consumer wants it.


class ParameterWriter:
    def __init__(self, editor: ExportEditor) -> None:
        self._editor = editor
        self.min_bits = 4  # Narrower weights are cast up on loading.
        self.shares_values = True  # Whether parameters whose quantized values are equal may be one tensor.
        self._stored: dict[str, ir.Value] = {}  # Each parameter's quantized values, by its name.
        self._packed: dict[str, list[ir.Value]] = {}  # Those in the layout of MatMulNBits, with their scales.
        self._scales: list[tuple[str, ir.Value]] = []

    def names(self) -> dict[str, dict[str, str]]:
        """Return the names of each parameter's values and scale, once unused nodes have been removed."""
        packed = {
            name: {"packed": name_of(values), "scale": name_of(scale)} for name, (values, scale) in self._packed.items()
        }
        return packed | {
            name: {"codes": name_of(self._stored[name]), "scale": name_of(scale)}
            for name, scale in self._scales
            if scale.is_initializer()
        }

    def encoded(self, node: ir.Node, parameter: Parameter) -> list[ir.Value]:
        """Return the quantized values, scale and zero point. The runtime folds any Cast and Transpose on loading."""
        variable, config, order = parameter
        if config.policy.block_size is not None:
            return self._in_blocks(node, parameter)
        dtype = container(config.policy, 8 if order else self.min_bits)
        quantized = self._quantized(node, parameter, dtype)
        if order:
            quantized = self._editor.before(node, "Transpose", [quantized], perm=order)
        scale, zero_point = config.encoding()
        stored = self._editor.stored(f"{variable.name}_zero_point", zero_point, dtype)
        return [quantized, self._scale(variable, scale), stored]

    def dequantized(self, node: ir.Node, parameter: Parameter) -> ir.Value:
        policy, order = parameter.config.policy, parameter.order
        attributes = {} if policy.axis is None else {"axis": order.index(policy.axis) if order else policy.axis}
        attributes |= {} if policy.block_size is None else {"block_size": policy.block_size}
        return self._editor.before(node, "DequantizeLinear", self.encoded(node, parameter), **attributes)

    def expanded_on_load(self, node: ir.Node, parameter: Parameter) -> ir.Value:
        """For a float kernel. The runtime folds a Cast and a Mul once, but would run a DQ on every call."""
        value = self._editor.before(node, "Cast", [self._quantized(node, parameter)], to=_FLOAT)
        for op_type, other in self._rescaling(parameter):
            value = self._editor.before(node, op_type, [value, other])
        return value

    def for_nbits(self, parameter: Parameter) -> list[ir.Value]:
        """Return symmetric blocks and their scales, as MatMulNBits takes them."""
        variable, config, _ = parameter
        if variable.name not in self._packed:
            policy, (scale, zero_point) = config.policy, config.encoding()
            parts = quantize(variable.value, scale, zero_point, policy), scale
            quantized, scale = (part if policy.axis == 1 else part.T for part in parts)
            blocks = nbits.packed(quantized.numpy(), container(policy).bitwidth, policy.block_size or 0)
            self._packed[variable.name] = [
                self._editor.constant(f"{variable.name}_codes", blocks),
                self._editor.stored(f"{variable.name}_scale", scale.contiguous(), shared=False),
            ]
        return self._packed[variable.name]

    def write_lookup(self, gather: ir.Node, parameter: Parameter) -> None:
        """Gather first, so that only the rows in use are dequantized."""
        policy = parameter.config.policy
        gather.replace_input_with(0, self._quantized(gather, parameter, container(policy, 8)))
        quantized = gather.outputs[0]
        value = self._editor.append(quantized, "Cast", to=_FLOAT)
        quantized.type = quantized.shape = None
        for op_type, other in self._rescaling(parameter):
            if policy.axis is not None:
                other = self._editor.before(gather, "Gather", [other, operand(gather, 1)], axis=0)
            value = self._editor.append(value, op_type, [other])

    def _in_blocks(self, node: ir.Node, parameter: Parameter) -> list[ir.Value]:
        variable, config, order = parameter
        scale, zero_point = config.encoding()
        parts = [self._quantized(node, parameter), self._scale(variable, scale)]
        if not config.policy.symmetric:
            parts.append(self._editor.stored(f"{variable.name}_zero_point", zero_point, container(config.policy)))
        return [self._editor.before(node, "Transpose", [part], perm=order) if order else part for part in parts]

    def _scale(self, variable: QuantableVariable, scale: torch.Tensor) -> ir.Value:
        self._scales.append((variable.name, self._editor.stored(f"{variable.name}_scale", scale)))
        return self._scales[-1][1]

    def _quantized(self, node: ir.Node, parameter: Parameter, dtype: ir.DataType | None = None) -> ir.Value:
        variable, config, _ = parameter
        if variable.name not in self._stored:
            quantized = quantize(variable.value, *config.encoding(), config.policy)
            self._stored[variable.name] = self._editor.stored(
                f"{variable.name}_codes", quantized, container(config.policy), shared=self.shares_values
            )
        stored = self._stored[variable.name]
        if dtype is None or dtype == stored.dtype:
            return stored
        return self._editor.before(node, "Cast", [stored], to=int(dtype))

    def _rescaling(self, parameter: Parameter) -> list[tuple[str, ir.Value]]:
        variable, config, _ = parameter
        scale, zero_point = (along(part, variable.value, config.policy) for part in config.encoding())
        shift = [("Sub", self._editor.stored(f"{variable.name}_zero_point", zero_point))] if zero_point.any() else []
        return [*shift, ("Mul", self._scale(variable, scale))]
