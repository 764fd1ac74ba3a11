"""Undoes the NCHWc layout, in which ONNX Runtime saves a CNN that it has fully optimized.

Channels stay padded to whole blocks, with zeros.
"""

from functools import cache

import numpy as np
import onnx
import onnx_ir as ir

from quantmill import ort_session
from quantmill.graph.editor import (
    Editor,
    attribute,
    constant_of,
    is_op,
    operand,
    retype,
    set_attributes,
    take_attribute,
)
from quantmill.graph.passes.fused_ops import CONTRIB

_NCHWC = "com.microsoft.nchwc"


def use_plain_layout(model: ir.Model) -> None:
    """A Conv becomes a FusedConv, which a later pass splits."""
    editor, blocked = Editor(model), set[ir.Value | None]()
    for node in list(model.graph.all_nodes()):
        if node.domain == _NCHWC:
            blocked.update(node.outputs if node.op_type != "ReorderOutput" else ())
            _unblock(editor, node)
        elif is_op(node, "Reshape") and node.inputs[0] in blocked:  # It shows the blocks to an op that broadcasts.
            editor.bypass(node, [operand(node, 0)])
        elif not blocked.isdisjoint(node.inputs):
            blocked.update(node.outputs)


def _unblock(editor: Editor, node: ir.Node) -> None:
    if node.op_type == "Conv":
        editor.set_constant(node, 1, _plain_weight(np.asarray(constant_of(operand(node, 1)))), "weight")
        retype(node, "FusedConv", node.inputs, CONTRIB)
    elif node.op_type == "ReorderInput":
        _enter(editor, node)
    elif node.op_type == "ReorderOutput":
        _leave(editor, node)
    elif node.op_type == "Upsample":
        scales = editor.constant(f"{node.name}_scales", np.array(take_attribute(node, "scales"), np.float32))
        mode = attribute(node, "coordinate_transformation_mode", "asymmetric")
        set_attributes(node, coordinate_transformation_mode=mode, nearest_mode="floor")
        retype(node, "Resize", [operand(node, 0), None, scales])
    else:
        retype(node, node.op_type, node.inputs)


def _plain_weight(weight: np.ndarray) -> np.ndarray:
    """Outputs are always in blocks, and inputs unless the Conv is depthwise or reads a plain image."""
    (outputs, inputs), block = weight.shape[:2], _block_size()
    inner = block if inputs >= block else 1
    blocks = weight.reshape(outputs // block, inputs // inner, -1, inner, block)
    return np.ascontiguousarray(blocks.transpose(0, 4, 1, 3, 2)).reshape(weight.shape)


def _enter(editor: Editor, node: ir.Node) -> None:
    value, channels_last = operand(node, 0), attribute(node, "channels_last")
    channels = value.shape[-1 if channels_last else 1] if value.shape else None
    value = editor.before(node, "Transpose", [value], perm=[0, 3, 1, 2]) if channels_last else value
    if isinstance(channels, int) and (missing := -channels % _block_size()):
        value = editor.before(node, "Pad", [value, _integers(editor, node, [0, 0, 0, 0, 0, missing, 0, 0])])
    node.attributes.clear()
    retype(node, "Identity", [value])


def _leave(editor: Editor, node: ir.Node) -> None:
    value, channels = operand(node, 0), attribute(node, "channels")
    if channels % _block_size():
        value = editor.before(node, "Slice", [value, *(_integers(editor, node, [it]) for it in (0, channels, 1))])
    value = editor.before(node, "Transpose", [value], perm=[0, 2, 3, 1]) if attribute(node, "channels_last") else value
    editor.absorb(node, editor.before(node, "Identity", [value]))


def _integers(editor: Editor, node: ir.Node, numbers: list[int]) -> ir.Value:
    return editor.constant(f"{node.name}_constant", np.array(numbers, np.int64))


@cache
def _block_size() -> int:
    """The file does not state it, and runs only where it is the same as where the file was saved."""
    text = f"""<ir_version: 8, opset_import: ["{_NCHWC}" : 1]>
        probe (float[1,4,1,1] x) => (float[] y) {{ y = {_NCHWC}.ReorderInput(x) }}"""
    model = onnx.parser.parse_model(text).SerializeToString()
    session = ort_session.open_session(model, ort_session.session_options(optimize=False, threads=1))
    return int(session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1])
