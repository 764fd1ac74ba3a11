"""A variant of an exported model that gives, on any processor, what int8 weights give with VNNI."""

import numpy as np
import onnx_ir as ir

from quantmill.graph.editor import Editor, input_at, is_op, nodes_of, operand, replace_input


def make_weights_unsigned(model: ir.Model) -> None:
    """Shift int8 weights into uint8, whose slower kernels give on any processor what int8's give with VNNI.

    The runtime's own switch for this, `session.x64quantprecision`, skips bodies and fails on shared zero points.
    """
    editor, stored = Editor(model), dict[ir.Value, ir.Value]()
    for node in nodes_of(model, "DequantizeLinear", "MatMulInteger"):
        codes, zero_point = (1, 3) if is_op(node, "MatMulInteger") else (0, 2)
        offset = input_at(node, zero_point)
        is_activation = is_op(operand(node, codes).producer(), "QuantizeLinear")
        if offset is not None and offset.dtype == ir.DataType.INT8 and not is_activation:
            for index in (codes, zero_point):
                value = operand(node, index)
                if value.const_value is None:
                    node.replace_input_with(index, _shifted_on_load(editor, node, value))
                    continue
                if value not in stored:
                    stored[value] = editor.constant(f"{value.name}_unsigned", _shifted(value.const_value))
                replace_input(node, index, stored[value])


def _shifted(codes: ir.TensorProtocol) -> ir.LazyTensor:
    return ir.LazyTensor(
        lambda: ir.Tensor(np.asarray(codes.numpy().view(np.uint8) ^ 128)),
        ir.DataType.UINT8,
        ir.Shape(codes.shape.numpy()),
    )


def _shifted_on_load(editor: Editor, reader: ir.Node, codes: ir.Value) -> ir.Value:
    """For codes behind a Cast or a Transpose. The runtime folds all of it, but slowly in a large graph."""
    wide = editor.before(reader, "Cast", [codes], to=int(ir.DataType.INT32))
    shifted = editor.before(reader, "Add", [wide, editor.constant("shift", np.array(128, np.int32))])
    return editor.before(reader, "Cast", [shifted], to=int(ir.DataType.UINT8))
