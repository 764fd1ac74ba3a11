"""Matrix products whose input is scaled as the model runs, in the form that the runtime fuses into one kernel."""

import onnx_ir as ir

from quantmill.graph.editing import graph_of, input_at, operand
from quantmill.stages.export.editor import ExportEditor


class DynamicWriter:
    def __init__(self, editor: ExportEditor) -> None:
        self._editor = editor
        self._quantized: dict[tuple[ir.Value, int], ir.Node] = {}

    def replace(self, layer: ir.Node, weight: list[ir.Value]) -> None:
        """Replace a Gemm or MatMul, given the codes, scale and zero point of its weight with the outputs last."""
        editor, bias = self._editor, input_at(layer, 2)
        codes, scale, zero_point = self._quantize(layer).outputs
        products = editor.before(layer, "MatMulInteger", [codes, weight[0], zero_point, weight[2]])
        steps = editor.before(layer, "Cast", [products], to=int(ir.DataType.FLOAT))
        result = editor.before(layer, "Mul", [steps, editor.before(layer, "Mul", [scale, weight[1]])])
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
