"""Folds a Transpose that moves only axes of size 1 into the Reshape beside it. A decoding step has dozens."""

import numpy as np
import onnx_ir as ir

from quantmill.graph.editor import Editor, attribute, constant_of, is_op, nodes_of, only_consumer, operand


def fold_unit_transposes(model: ir.Model) -> None:
    editor, permuted = Editor(model), dict[tuple[object, ...], ir.Value]()
    for node in filter(_keeps_the_order, nodes_of(model, "Transpose")):
        source, order = operand(node, 0), attribute(node, "perm")
        before, after = source.producer(), only_consumer(node.outputs[0])
        if after is not None and _states_all_sizes(after) and after.inputs[0] is node.outputs[0]:
            editor.bypass(node, [source])
        elif before is not None and _states_all_sizes(before) and only_consumer(source) is node:
            if (key := (operand(before, 1), *order, id(before.graph))) not in permuted:
                places = editor.constant(f"{node.name}_order", np.array(order, np.int64))
                permuted[key] = editor.before(before, "Gather", [operand(before, 1), places])
            if _precedes(permuted[key].producer(), before):
                before.replace_input_with(1, permuted[key])
                source.shape = node.outputs[0].shape
                editor.bypass(node, [source])


def _keeps_the_order(node: ir.Node) -> bool:
    shape, order = operand(node, 0).shape, attribute(node, "perm")
    moved = None if shape is None or order is None else [axis for axis in order if shape[axis] != 1]
    return moved is not None and moved == sorted(moved)


def _states_all_sizes(node: ir.Node) -> bool:
    """Without allowzero, a size of 0 stands for that of the same axis of the input."""
    if not is_op(node, "Reshape"):
        return False
    sizes = constant_of(node.inputs[1])
    return bool(attribute(node, "allowzero", 0)) or (sizes is not None and bool(sizes.all()))


def _precedes(first: ir.Node | None, second: ir.Node) -> bool:
    return next(node for node in second.graph or () if node in (first, second)) is first
