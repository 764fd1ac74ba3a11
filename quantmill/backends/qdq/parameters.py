"""Weights and biases, stored as integers, and the nodes that bring them back to float."""

from typing import NamedTuple

import onnx_ir as ir
import torch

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
    order: list[int] | None = None  # The permutation in which its reader wants it.


class ParameterWriter:
    def __init__(self, editor: ExportEditor) -> None:
        self._editor = editor
        self.min_bits = 4  # Narrower weights are cast up on loading.
        self._stored: dict[str, ir.Value] = {}  # Each parameter's codes, by its name.
        self._scales: list[tuple[str, ir.Value]] = []

    def names(self) -> dict[str, dict[str, str]]:
        """Return the names of each parameter's codes and scale, once unused nodes have been removed."""
        return {
            name: {"codes": name_of(self._stored[name]), "scale": name_of(scale)}
            for name, scale in self._scales
            if scale.is_initializer()
        }

    def encoded(self, node: ir.Node, parameter: Parameter) -> list[ir.Value]:
        """Return the codes, the scale and the zero point. The runtime folds any Cast and Transpose on loading."""
        variable, config, order = parameter
        if config.policy.block_size is not None:
            return self._in_blocks(node, parameter)
        dtype = container(config.policy, 8 if order else self.min_bits)
        codes = self._codes(node, parameter, dtype)
        if order:
            codes = self._editor.before(node, "Transpose", [codes], perm=order)
        scale, offset = config.encoding()
        zero_point = self._editor.stored(f"{variable.name}_zero_point", offset, dtype)
        return [codes, self._scale(variable, scale), zero_point]

    def dequantized(self, node: ir.Node, parameter: Parameter) -> ir.Value:
        policy, order = parameter.config.policy, parameter.order
        attributes = {} if policy.axis is None else {"axis": order.index(policy.axis) if order else policy.axis}
        attributes |= {} if policy.block_size is None else {"block_size": policy.block_size}
        return self._editor.before(node, "DequantizeLinear", self.encoded(node, parameter), **attributes)

    def expanded_on_load(self, node: ir.Node, parameter: Parameter) -> ir.Value:
        """For a float kernel. The runtime folds a Cast and a Mul once, but would run a DQ on every call."""
        value = self._editor.before(node, "Cast", [self._codes(node, parameter)], to=_FLOAT)
        for op_type, other in self._rescaling(parameter):
            value = self._editor.before(node, op_type, [value, other])
        return value

    def write_lookup(self, gather: ir.Node, parameter: Parameter) -> None:
        """Look the codes up first, so that only the rows in use are brought back to float."""
        policy = parameter.config.policy
        gather.replace_input_with(0, self._codes(gather, parameter, container(policy, 8)))
        codes = gather.outputs[0]
        value = self._editor.append(codes, "Cast", to=_FLOAT)
        codes.type = codes.shape = None
        for op_type, other in self._rescaling(parameter):
            if policy.axis is not None:
                other = self._editor.before(gather, "Gather", [other, operand(gather, 1)], axis=0)
            value = self._editor.append(value, op_type, [other])

    def _in_blocks(self, node: ir.Node, parameter: Parameter) -> list[ir.Value]:
        variable, config, order = parameter
        scale, offset = config.encoding()
        parts = [self._codes(node, parameter), self._scale(variable, scale)]
        if not config.policy.symmetric:
            parts.append(self._editor.stored(f"{variable.name}_zero_point", offset, container(config.policy)))
        return [self._editor.before(node, "Transpose", [part], perm=order) if order else part for part in parts]

    def _scale(self, variable: QuantableVariable, scale: torch.Tensor) -> ir.Value:
        self._scales.append((variable.name, self._editor.stored(f"{variable.name}_scale", scale)))
        return self._scales[-1][1]

    def _codes(self, node: ir.Node, parameter: Parameter, dtype: ir.DataType | None = None) -> ir.Value:
        variable, config, _ = parameter
        if variable.name not in self._stored:
            codes = quantize(variable.value, *config.encoding(), config.policy)
            self._stored[variable.name] = self._editor.stored(f"{variable.name}_codes", codes, container(config.policy))
        stored = self._stored[variable.name]
        if dtype is None or dtype == stored.dtype:
            return stored
        return self._editor.before(node, "Cast", [stored], to=int(dtype))

    def _rescaling(self, parameter: Parameter) -> list[tuple[str, ir.Value]]:
        variable, config, _ = parameter
        scale, offset = (along(part, variable.value, config.policy) for part in config.encoding())
        shift = [("Sub", self._editor.stored(f"{variable.name}_zero_point", offset))] if offset.any() else []
        return [*shift, ("Mul", self._scale(variable, scale))]
