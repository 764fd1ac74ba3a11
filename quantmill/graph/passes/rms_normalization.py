"""Writes an RMS normalization with a Div in place of 1 / sqrt, since ONNX Runtime fuses only that form."""

import onnx_ir as ir

from quantmill.graph.editor import constant_of, is_op, nodes_of, only_consumer, operand, remove_node, retype


def divide_by_roots(model: ir.Model) -> None:
    for node in nodes_of(model, "Reciprocal", "Div"):
        root, product = operand(node, len(node.inputs) - 1), only_consumer(node.outputs[0])
        dividend = constant_of(node.inputs[0])
        is_reciprocal = is_op(node, "Reciprocal") or (dividend is not None and dividend.ndim == 0 and dividend == 1)
        if is_reciprocal and is_op(root.producer(), "Sqrt") and product is not None and is_op(product, "Mul"):
            others = [value for value in product.inputs if value is not node.outputs[0]]
            if len(others) == 1 and constant_of(others[0]) is None:
                retype(product, "Div", [others[0], root])
                remove_node(node)
