"""Matrix products as MatMulInteger, in the pattern that the runtime fuses into one kernel with a float bias."""

from collections.abc import Sequence

import onnx_ir as ir
import torch

from quantmill.graph.editor import graph_of, input_at, operand
from quantmill.stages.export.editor import ExportEditor


class ProductWriter:
    def __init__(self, editor: ExportEditor) -> None:
        self._editor = editor
        self._quantized: dict[tuple[ir.Value, int], ir.Node] = {}

    def write_dynamic(self, layer: ir.Node, weight: Sequence[ir.Value]) -> None:
        """Replace a Gemm or MatMul, given the codes, scale and zero point of its weight with the outputs last."""
        self._replace(layer, self._quantize(layer).outputs, weight)

    def write_static(self, matmul: ir.Node) -> None:
        """Replace a MatMul of two DQs. Only in this form does the runtime take the bias after it into the kernel."""
        producers = [operand(matmul, index).producer() for index in (0, 1)]
        (codes, scale, zero_point), weight = ([operand(dq, index) for index in range(3)] for dq in producers if dq)
        # The fusion needs a Mul of the two scales, which the runtime would fold if it saw two constants.
        one = self._editor.stored("one", torch.tensor(1), ir.DataType.UINT8)
        self._replace(
            matmul, [codes, self._editor.before(matmul, "DequantizeLinear", [one, scale]), zero_point], weight
        )

    def _replace(self, layer: ir.Node, activation: Sequence[ir.Value], weight: Sequence[ir.Value]) -> None:
        editor, bias = self._editor, input_at(layer, 2)
        products = editor.before(layer, "MatMulInteger", [activation[0], weight[0], activation[2], weight[2]])
        steps = editor.before(layer, "Cast", [products], to=int(ir.DataType.FLOAT))
        result = editor.before(layer, "Mul", [steps, editor.before(layer, "Mul", [activation[1], weight[1]])])
        editor.absorb(layer, result if bias is None else editor.before(layer, "Add", [result, bias]))

    def _quantize(self, layer: ir.Node) -> ir.Node:
        value = operand(layer, 0)
        key = value, id(layer.graph)
        if key not in self._quantized:
            name = self._editor.names.fresh(f"{layer.name}_DynamicQuantizeLinear")
            node = self._quantized[key] = ir.node("DynamicQuantizeLinear", [value], num_outputs=3, name=name)
            for output, part in zip(node.outputs, ("codes", "scale", "zero_point"), strict=True):
                output.name = self._editor.names.fresh(f"{name}_{part}")
            graph_of(layer).insert_before(layer, node)
        return self._quantized[key]
