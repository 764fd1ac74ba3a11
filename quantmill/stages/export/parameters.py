"""Weights and biases, stored as integers, and the nodes that bring them back to float."""

import onnx_ir as ir
import torch

from quantmill.graph.operands import permutation
from quantmill.numerics import along, quantize
from quantmill.quantization import QuantableVariable, TensorQuantizationConfig
from quantmill.stages.export.containers import container
from quantmill.stages.export.editor import Editor

Config = TensorQuantizationConfig


class ParameterWriter:
    def __init__(self, editor: Editor, integer_kernels: bool) -> None:
        self._editor = editor
        self._least_bits = 8 if integer_kernels else 4
        self._stored: dict[str, ir.Value] = {}

    def dequantized(
        self, node: ir.Node, variable: QuantableVariable, config: Config, transpose: ir.Node | None = None
    ) -> ir.Value:
        """Return the parameter straight from a DQ. A Transpose goes before it, where the runtime folds it."""
        codes, axis = self._codes(variable, config), config.policy.axis
        if transpose is not None:
            order = permutation(transpose, variable.value.ndim)
            codes = self._editor.before(node, "Transpose", self._widened(node, codes, config, 8), perm=order)
            axis = None if axis is None else order.index(axis)
        scale, offset = config.encoding()
        dtype = container(config.policy, self._least_bits if transpose is None else 8)
        encoding = (
            self._editor.constant(f"{variable.name}_scale", scale),
            self._editor.constant(f"{variable.name}_zero_point", offset, dtype),
        )
        if transpose is None:
            codes = self._widened(node, codes, config, self._least_bits)
        return self._editor.before(node, "DequantizeLinear", codes, *encoding, axis=axis)

    def expanded_on_load(self, node: ir.Node, variable: QuantableVariable, config: Config) -> ir.Value:
        """For a float kernel. The runtime folds a Cast and a Mul once, but would run a DQ on every call."""
        codes = self._codes(variable, config)
        return self._rescaled(node, codes, *self._broadcast_encoding(variable, config))

    def write_lookup(self, gather: ir.Node, variable: QuantableVariable, config: Config) -> None:
        """Look the codes up first, so that only the rows in use are brought back to float."""
        codes = self._codes(variable, config)
        gather.replace_input_with(0, self._widened(gather, codes, config, 8))
        indices = gather.inputs[1]
        assert indices is not None
        encoding = self._broadcast_encoding(variable, config)
        if config.policy.axis is not None:
            encoding = [self._editor.before(gather, "Gather", part, indices, axis=0) for part in encoding]
        self._editor.rewrite_output(gather.outputs[0], lambda anchor, rows: self._rescaled(anchor, rows, *encoding))

    def _codes(self, variable: QuantableVariable, config: Config) -> ir.Value:
        if variable.name not in self._stored:
            codes = quantize(variable.value, *config.encoding(), config.policy)
            self._stored[variable.name] = self._editor.constant(f"{variable.name}_q", codes, container(config.policy))
        return self._stored[variable.name]

    def _widened(self, node: ir.Node, codes: ir.Value, config: Config, least_bits: int) -> ir.Value:
        """The runtime has no 4-bit kernels, but folds this Cast on loading and then uses its 8-bit ones."""
        wide = container(config.policy, least_bits)
        return codes if wide == container(config.policy) else self._editor.before(node, "Cast", codes, to=int(wide))

    def _broadcast_encoding(self, variable: QuantableVariable, config: Config) -> list[ir.Value]:
        scale, offset = (along(part, variable.value, config.policy) for part in config.encoding())
        parts: dict[str, torch.Tensor] = {"scale": scale} | ({"zero_point": offset} if offset.any() else {})
        return [self._editor.constant(f"{variable.name}_{kind}", part) for kind, part in parts.items()]

    def _rescaled(self, anchor: ir.Node, codes: ir.Value, scale: ir.Value, offset: ir.Value | None = None) -> ir.Value:
        steps = self._editor.before(anchor, "Cast", codes, to=int(ir.DataType.FLOAT))
        if offset is not None:
            steps = self._editor.before(anchor, "Sub", steps, offset)
        return self._editor.before(anchor, "Mul", steps, scale)
