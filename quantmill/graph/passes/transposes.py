"""Cancels the Transposes that converters from TensorFlow put around every Conv.

onnxscript's rules merge only adjacent Transposes, and these have elementwise ops between them.
"""

import numpy as np
import onnx_ir as ir

from quantmill.graph.editor import Editor, attribute, constant_of, is_op, nodes_of, operand, set_attributes

_ELEMENTWISE = (
    *("Abs", "Add", "Clip", "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Max"),
    *("Min", "Mish", "Mul", "Neg", "Pow", "PRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh"),
)
Permutation = tuple[int, ...]


def cancel_transposes(model: ir.Model) -> None:
    editor = Editor(model)
    seen: set[ir.Node] = set()
    for node in nodes_of(model, *_ELEMENTWISE):
        if node not in seen:
            region = _region_around(node)
            seen.update(region)
            _run_untransposed(editor, region)
    for node in nodes_of(model, "Transpose"):
        _merge_with_previous(editor, node)


def _permutation(node: ir.Node | None) -> Permutation | None:
    if node is None or not is_op(node, "Transpose"):
        return None
    return tuple(attribute(node, "perm", ())) or None


def _inverse(permutation: Permutation) -> Permutation:
    return tuple(np.argsort(permutation).tolist())


def _region_around(start: ir.Node) -> dict[ir.Node, None]:
    """Return the elementwise nodes that are connected to `start`, as an ordered set."""
    region, waiting = {start: None}, [start]
    while waiting:
        node = waiting.pop()
        for other in (*node.predecessors(), *node.successors()):
            if other not in region and other.graph is start.graph and is_op(other, *_ELEMENTWISE):
                region[other] = None
                waiting.append(other)
    return region


def _run_untransposed(editor: Editor, region: dict[ir.Node, None]) -> None:
    """If all data enters through one Transpose and leaves through its inverse, do without both."""
    ports = [(node, index, value) for node in region for index, value in enumerate(node.inputs) if value is not None]
    constants = [(node, index, value) for node, index, value in ports if value.is_initializer()]
    entries = [port for port in ports if not port[2].is_initializer() and port[2].producer() not in region]
    exits = [consumer for node in region for consumer in node.successors() if consumer not in region]
    entering = {_permutation(value.producer()) for _, _, value in entries}
    permutation = entering.pop() if len(entering) == 1 else None
    if permutation is None or {_permutation(node) for node in exits} != {_inverse(permutation)}:
        return
    if any(node.outputs[0].is_graph_output() for node in region):
        return
    if any(len(value.shape or ()) > len(permutation) for _, _, value in constants):
        return
    for node, index, value in entries:
        node.replace_input_with(index, value.producer().inputs[0])  # type: ignore[union-attr]
    for node, index, value in constants:
        content = np.asarray(constant_of(value))
        if content.size > 1:
            full = content.reshape((1,) * (len(permutation) - content.ndim) + content.shape)
            editor.set_constant(node, index, np.ascontiguousarray(full.transpose(_inverse(permutation))), "operand")
    for node in exits:
        editor.bypass(node, [operand(node, 0)])


def _merge_with_previous(editor: Editor, node: ir.Node) -> None:
    previous, second = operand(node, 0).producer(), _permutation(node)
    first = _permutation(previous)
    if second is None:
        return
    if previous is not None and first is not None:
        second = tuple(first[axis] for axis in second)
        node.replace_input_with(0, operand(previous, 0))
        set_attributes(node, perm=list(second))
    if second == tuple(range(len(second))):
        editor.bypass(node, [operand(node, 0)])
