"""Raises a model's opset in place, rewriting the nodes whose form or meaning changed on the way.

onnxscript's converter starts at opset 18. ONNX's own drops the names of the nodes that it replaces, shifts a Resize
that shrinks by a pixel, and refuses a model with one of ONNX Runtime's own ops in the default domain.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from quantmill.errors import InputError
from quantmill.graph.editor import (
    Editor,
    attribute,
    constant_of,
    input_at,
    nodes_of,
    operand,
    rank_of,
    set_attributes,
    set_input,
    take_attribute,
)
from quantmill.graph.passes.shape_inference import annotate

_SOFTMAX_CHANGE = 13
Adapter = Callable[[Editor, ir.Node], object]


def convert_opset(model: ir.Model, version: int) -> ir.Model:
    """Raise the opset to `version` if it is lower, and return the same model. Its functions must be inlined."""
    current = model.opset_imports.get("", 0)
    if current < version:
        editor = Editor(model)
        for node in [node for node in model.graph.all_nodes() if node.domain == ""]:
            for step in range(current + 1, version + 1):
                if (step, node.op_type) in _ADAPTERS:
                    _ADAPTERS[step, node.op_type](editor, node)
            _require_valid(node, version)
            node.version = None
        model.opset_imports[""] = version
        if current < _SOFTMAX_CHANGE <= version:
            _convert_softmaxes(editor)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", model.opset_imports[""])], True)
    model.ir_version = max(model.ir_version, needed)
    return model


def _require_valid(node: ir.Node, version: int) -> None:
    if not onnx.defs.has(node.op_type, version):
        return  # One of ONNX Runtime's own, such as LayerNormalization before opset 17.
    schema = onnx.defs.get_schema(node.op_type, version)
    if schema.deprecated or not set(node.attributes) <= set(schema.attributes):
        raise _cannot_convert(node, version)


def _cannot_convert(node: ir.Node, version: int) -> InputError:
    return InputError(
        f"The {node.op_type} node '{node.name}' has no form in opset {version}. Export the model with a newer opset."
    )


def _to_inputs(*names: str) -> Adapter:
    """Return an adapter that turns these attributes into the inputs after the first."""

    def adapt(editor: Editor, node: ir.Node) -> None:
        for index, name in enumerate(names, 1):
            content = take_attribute(node, name)
            if isinstance(content, float):
                with np.errstate(over="ignore"):
                    scalar = np.array(content).astype((operand(node, 0).dtype or ir.DataType.FLOAT).numpy())
                editor.set_constant(node, index, scalar, name)
            elif content is not None:
                vector = np.array(content, np.float32 if name == "scales" else np.int64).reshape(-1)
                editor.set_constant(node, index, vector, name)

    return adapt


def _batch_norm_9(editor: Editor, node: ir.Node) -> None:
    if not take_attribute(node, "spatial", 1) and rank_of(operand(node, 1)) != 1:
        raise _cannot_convert(node, 9)


def _scan_9(editor: Editor, node: ir.Node) -> None:
    raise _cannot_convert(node, 9)  # Until then it had a batch axis.


def _rename(editor: Editor, node: ir.Node, *, op_type: str) -> None:
    node.op_type = op_type


def _scale_and_shift_10(editor: Editor, node: ir.Node) -> None:
    """The experimental ImageScaler and Affine were removed."""
    if node.op_type == "Affine":
        scale, shift = attribute(node, "alpha", 1.0), np.array(attribute(node, "beta", 0.0), np.float32)
    else:
        scale, shift = attribute(node, "scale", 1.0), np.array(attribute(node, "bias", 0), np.float32).reshape(-1, 1, 1)
    node.op_type = "Mul"
    node.attributes.clear()
    editor.set_constant(node, 1, np.array(scale, np.float32), "scale")
    editor.append(node.outputs[0], "Add", [editor.constant(f"{node.name}_shift", shift)])


def _resize_11(editor: Editor, node: ir.Node) -> None:
    scales = constant_of(operand(node, 1))
    set_input(node, 2, operand(node, 1))
    set_input(node, 1, editor.constant(f"{node.name}_roi", np.zeros(0, np.float32)))
    # The old op took the pixel before when enlarging, and the one after when shrinking.
    shrinks = scales is not None and bool((scales < 1).any())
    set_attributes(node, coordinate_transformation_mode="asymmetric", nearest_mode="ceil" if shrinks else "floor")


def _convert_softmaxes(editor: Editor) -> None:
    """These come last, because they need ranks, and inference finds more of those in the newer opset."""
    nodes = list(nodes_of(editor.model, "Hardmax", "LogSoftmax", "Softmax"))
    if any(rank_of(operand(node, 0)) is None for node in nodes):
        annotate(editor.model)
    for node in nodes:
        _softmax_13(editor, node)


def _softmax_13(editor: Editor, node: ir.Node) -> None:
    """The old ops ran over all axes from `axis` on, as one."""
    data, axis = operand(node, 0), attribute(node, "axis", 1)
    set_attributes(node, axis=-1)
    if axis == -1 or axis + 1 == rank_of(data):
        return
    shape = editor.before(node, "Shape", [data])
    set_input(node, 0, editor.before(node, "Flatten", [data], axis=axis))
    editor.append(node.outputs[0], "Reshape", [shape])
    node.outputs[0].shape = None


def _split_18(editor: Editor, node: ir.Node) -> None:
    if input_at(node, 1) is None:
        set_attributes(node, num_outputs=len(node.outputs))


def _dft_20(editor: Editor, node: ir.Node) -> None:
    editor.set_constant(node, 2, np.array(take_attribute(node, "axis", 1), np.int64), "axis")


def _grid_sample_20(editor: Editor, node: ir.Node) -> None:
    set_attributes(node, mode=attribute(node, "mode", "bilinear").removeprefix("bi"))


def _group_norm_21(editor: Editor, node: ir.Node) -> None:
    """Scale and bias were given for each group, and are now given for each channel."""
    shape = operand(node, 0).shape
    channels = None if shape is None else shape[1]
    for index, role in ((1, "scale"), (2, "bias")):
        content = constant_of(operand(node, index))
        if content is None or not isinstance(channels, int):
            raise _cannot_convert(node, 21)
        editor.set_constant(node, index, np.repeat(content, channels // content.size), role)


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# By the opset that brought the change. Any other new version of an op only accepts more than the last.
_ADAPTERS: dict[tuple[int, str], Adapter] = {
    (9, "BatchNormalization"): _batch_norm_9,
    (9, "Scan"): _scan_9,
    (9, "Upsample"): _to_inputs("scales"),
    (10, "Affine"): _scale_and_shift_10,
    (10, "ImageScaler"): _scale_and_shift_10,
    (10, "Slice"): _to_inputs("starts", "ends", "axes"),
    (10, "TopK"): _to_inputs("k"),
    (10, "Upsample"): partial(_rename, op_type="Resize"),
    (11, "Clip"): _to_inputs("min", "max"),
    (11, "Pad"): _to_inputs("pads", "value"),
    (11, "Resize"): _resize_11,
    (11, "Scatter"): partial(_rename, op_type="ScatterElements"),
    (12, "Dropout"): lambda _, node: take_attribute(node, "ratio"),  # It has no effect in inference.
    (13, "Split"): _to_inputs("split"),
    **{(13, name): _to_inputs("axes") for name in ("ReduceSum", "Squeeze", "Unsqueeze")},
    (16, "RoiAlign"): lambda _, node: set_attributes(node, coordinate_transformation_mode="output_half_pixel"),
    (18, "Split"): _split_18,
    **{(18, f"Reduce{name}"): _to_inputs("axes") for name in _REDUCTIONS},
    (20, "DFT"): _dft_20,
    (20, "GridSample"): _grid_sample_20,
    (21, "GroupNormalization"): _group_norm_21,
}
