"""Folds a space-to-depth step, such as the Focus stem of YOLOv5 and YOLOX, into a wider and strided Conv.

That saves two copies of the image, and the padding of its twelve channels to whole vectors.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantmill.graph.editor import (
    Editor,
    attribute,
    constant_of,
    input_at,
    is_op,
    nodes_of,
    only_consumer,
    operand,
    set_attributes,
)
from quantmill.graph.passes.dead_code import remove_dead_code

_TO_THE_END = 2**31 - 1


class _Blocks(NamedTuple):
    image: ir.Value
    size: int
    corners: list[tuple[int, int]]  # The row and column within a block that each group of channels holds.


def fold_space_to_depth(model: ir.Model) -> None:
    editor, is_changed = Editor(model), False
    for conv in nodes_of(model, "Conv"):
        weight, is_plain = constant_of(input_at(conv, 1)), attribute(conv, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
        is_dense = attribute(conv, "group", 1) == 1 and set(attribute(conv, "dilations", [1])) == {1}
        blocks = _blocks(operand(conv, 0).producer()) if only_consumer(operand(conv, 0)) is conv else None
        if blocks is None or weight is None or weight.ndim != 4 or not (is_plain and is_dense):
            continue
        size, parts = blocks.size, np.split(weight, len(blocks.corners), axis=1)
        wide = np.zeros((*parts[0].shape[:2], *(size * side for side in weight.shape[2:])), weight.dtype)
        for (row, column), part in zip(blocks.corners, parts, strict=True):
            wide[:, :, row::size, column::size] = part
        conv.replace_input_with(0, blocks.image)
        editor.set_constant(conv, 1, wide, "weight")
        strides, pads = ([size * n for n in attribute(conv, *own)] for own in (("strides", [1, 1]), ("pads", [0] * 4)))
        set_attributes(conv, kernel_shape=list(wide.shape[2:]), strides=strides, pads=pads, auto_pad="NOTSET")
        is_changed = True
    if is_changed:
        remove_dead_code(model)


def _blocks(node: ir.Node | None) -> _Blocks | None:
    if node is not None and is_op(node, "SpaceToDepth") and attribute(node, "mode", "DCR") == "DCR":
        size = attribute(node, "blocksize")
        return _Blocks(operand(node, 0), size, [(row, column) for row in range(size) for column in range(size)])
    if node is None or not is_op(node, "Concat") or attribute(node, "axis") not in (1, -3) or len(node.inputs) != 4:
        return None
    found = [_every_other_pixel(operand(node, index)) for index in range(4)]
    images, corners = {item and item[0] for item in found}, [item[1] for item in found if item]
    return _Blocks(found[0][0], 2, corners) if found[0] and len(images) == 1 and len(set(corners)) == 4 else None


def _every_other_pixel(value: ir.Value) -> tuple[ir.Value, tuple[int, int]] | None:
    """Return the image that Slices take every other row and column of, and where they start."""
    starts: dict[int, int] = {}
    while len(starts) < 2:
        node = value.producer()
        parts = [constant_of(item) for item in node.inputs[1:]] if node and is_op(node, "Slice") else []
        if node is None or len(known := [part.tolist() for part in parts if part is not None]) != 4:
            return None
        value = operand(node, 0)
        for start, end, axis, step in zip(*known, strict=True):
            side = value.shape[axis] if value.shape is not None else None
            is_whole = end >= (side if isinstance(side, int) else _TO_THE_END)
            if not is_whole or step != 2 or start not in (0, 1) or axis % 4 not in (2, 3) or axis % 4 in starts:
                return None
            starts[axis % 4] = start
    return value, (starts[2], starts[3])
