"""Variants of a model with inner tensors as outputs or inputs, or with weights that cannot saturate."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from quantmill.graph import clone_model, save_onnx
from quantmill.graph.editor import Editor, input_at, is_op, nodes_of, operand, replace_input
from quantmill.graph.nodes import name_of
from quantmill.ort_session import open_session, processor_saturates, session_options


def session_exposing(model: ir.Model, inner: Sequence[str], *, exact: bool = False) -> ort.InferenceSession:
    """With `exact`, no kernel saturates, and MatMulNBits does not round its float input."""
    model = exposing(model, inner)
    options = session_options()
    if exact:
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        if processor_saturates():
            make_weights_unsigned(model)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        save_onnx(model, Path(folder, "exposed.onnx"))
        return open_session(Path(folder, "exposed.onnx"), options)


def exposing(model: ir.Model, inner: Sequence[str]) -> ir.Model:
    model = clone_model(model)
    values = {name_of(value): value for node in model.graph for value in node.outputs}
    model.graph.outputs.extend(values[name] for name in inner if not values[name].is_graph_output())
    return model


def make_inputs(model: ir.Model, source: ir.Model, names: list[str]) -> None:
    """Have the consumers of these values read graph inputs of the same names. `source` knows their types."""
    own, typed = ({value.name: value for node in item.graph for value in node.outputs} for item in (model, source))
    for name in names:
        fed = ir.Value(name=name, type=typed[name].type, shape=typed[name].shape)
        if (value := own.get(name)) is not None:
            for node, index in list(value.uses()):
                node.replace_input_with(index, fed)
            value.name = f"{name}_computed"
        model.graph.inputs.append(fed)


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
