"""Constant folding, except where it would make the model larger.

onnxscript's folder computes with ONNX's reference evaluator, whose results differ from the runtime's in the last bits,
and it has no rule that keeps a shared weight one tensor.
"""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnx.helper import make_tensor_type_proto

from quantmill import ort_session
from quantmill.graph.analysis.equivalence import is_random
from quantmill.graph.editor import Editor, attribute, constant_of, graph_of, is_op, operand, set_attributes
from quantmill.graph.io.writer import is_feedable, lean_options
from quantmill.graph.nodes import name_of, subgraphs
from quantmill.graph.passes.dead_code import prune
from quantmill.graph.passes.shape_inference import annotate
from quantmill.graph.passes.shared_constants import is_matrix
from quantmill.ops.ort_fallback import input_name, single_node_model

_FREE_ELEMENTS = 4096  # A result of up to this size is stored even if its inputs were smaller.
_MAX_ITERATIONS = 4  # Folding reveals shapes, which allow more folding; a bound keeps the time linear.


def fold_constants(model: ir.Model) -> None:
    for _ in range(_MAX_ITERATIONS):
        folder = _Folder(model)
        folder.fold_graph(model.graph)
        if not folder.changed:
            return
        annotate(model)
        prune(model)


class _Folder:
    def __init__(self, model: ir.Model) -> None:
        self.changed = False
        self._editor = Editor(model)
        self._sessions: dict[Hashable, ort.InferenceSession] = {}
        self._results: dict[Hashable, list[ir.Value]] = {}

    def fold_graph(self, graph: ir.Graph) -> None:
        for node in graph:
            if is_op(node, "CastLike") and (dtype := operand(node, 1).dtype) is not None:
                node.op_type = "Cast"
                node.resize_inputs(1)
                set_attributes(node, to=int(dtype))
            for subgraph in subgraphs(node).values():
                self.fold_graph(subgraph)
            if is_op(node, "If"):
                self._take_branch(node)
            elif is_op(node, "Shape", "Size"):
                self._fold_shape(node)
            elif _is_constant(node):
                self._fold(node)

    def _take_branch(self, node: ir.Node) -> None:
        condition = constant_of(operand(node, 0))
        if condition is None:
            return
        branch = subgraphs(node)["then_branch" if condition.item() else "else_branch"]
        nodes, results = list(branch), list(branch.outputs)
        branch.outputs.clear()
        branch.remove(nodes)
        graph_of(node).insert_before(node, nodes)
        self._editor.bypass(node, results)
        self.changed = True

    def _fold_shape(self, node: ir.Node) -> None:
        data = operand(node, 0)
        if data.shape is None or (data.is_graph_output() and not data.is_graph_input()):
            return  # An output's shape is only what the file claims.
        sizes = list(data.shape)[attribute(node, "start", 0) : attribute(node, "end")]
        known = [size for size in sizes if isinstance(size, int)]
        if len(known) == len(sizes):
            content = np.array(known if is_op(node, "Shape") else math.prod(known), np.int64)
            self._replace(node, [content])

    def _fold(self, node: ir.Node) -> None:
        key = _computation(node)
        if key in self._results and all(value.is_initializer() for value in self._results[key]):
            self._editor.bypass(node, self._results[key])  # So a weight that is transposed twice is stored once.
            return
        arrays = [] if _inflates(node, _min_result_size(node)) else self._evaluate(node)
        if arrays and not _inflates(node, sum(array.size for array in arrays)):
            self._results[key] = self._replace(node, arrays)

    def _replace(self, node: ir.Node, arrays: list[np.ndarray]) -> list[ir.Value]:
        """Replace a node with initializers, which take the names of its outputs unless those are graph outputs."""
        constants = [
            (self._editor.constant if old.is_graph_output() else self._editor.named_constant)(name_of(old), array)
            for old, array in zip(node.outputs, arrays, strict=True)
        ]
        self._editor.bypass(node, constants)
        self.changed = True
        return constants

    def _evaluate(self, node: ir.Node) -> list[np.ndarray]:
        """Return the node's outputs, or nothing if ONNX Runtime cannot give them as arrays of numbers."""
        operands = {input_name(index): value for index, value in enumerate(node.inputs) if value}
        feed: dict[str, Any] = {name: constant_of(value) for name, value in operands.items()}
        key = _operation(node), tuple(value and value.dtype for value in node.inputs)
        try:
            if key not in self._sessions:
                types = {name: make_tensor_type_proto(value.dtype or 0, None) for name, value in operands.items()}
                proto = single_node_model(node, types, self._editor.model.opset_imports)
                self._sessions[key] = ort_session.open_session(proto, lean_options(threads=1))
            session = self._sessions[key]
            arrays = session.run(None, feed)
        except Exception:  # Such as an index out of range, in a branch that is never taken.
            return []
        for array, output in zip(arrays, session.get_outputs(), strict=True):
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub" or "float8" in output.type:
                return []
        # A view of a mapped weight would keep every page read from its file resident.
        return [a.copy() if any(np.may_share_memory(a, fed) for fed in feed.values()) else a for a in arrays]


def _is_constant(node: ir.Node) -> bool:
    if is_random(node) or subgraphs(node) or (is_op(node, "Identity") and node.outputs[0].is_graph_output()):
        return False
    tensors = [value.const_value for value in node.inputs if value is not None]
    return bool(tensors) and all(tensor is not None and is_feedable(tensor.dtype) for tensor in tensors)


def _size(value: ir.Value | None) -> int:
    return 0 if value is None or value.const_value is None else value.const_value.size


def _min_result_size(node: ir.Node) -> float:
    """Predict the result's size where possible, so as not to compute gigabytes only to drop them."""
    if not is_op(node, "ConstantOfShape", "Expand", "Tile"):
        shapes = [value.shape for value in node.outputs if value.shape is not None and value.shape.is_static()]
        return sum(math.prod(shape.numpy()) for shape in shapes)
    counts = np.asarray(constant_of(node.inputs[-1]), np.float64)
    return float(counts.prod()) * (_size(node.inputs[0]) if is_op(node, "Tile") else 1)


def _inflates(node: ir.Node, result_size: float) -> bool:
    """Tell whether the result outgrows the inputs, or is a second form of a weight that something else needs."""
    if result_size > max(_FREE_ELEMENTS, sum(map(_size, dict.fromkeys(node.inputs)))):
        return True
    key = _computation(node)
    weights = [value for value in node.inputs if value is not None and is_matrix(value) and _size(value) <= result_size]
    consumers = (use.node for value in weights for use in value.uses() if not is_op(use.node, "Shape", "Size"))
    return any(consumer.op_type != node.op_type or _computation(consumer) != key for consumer in consumers)


def _operation(node: ir.Node) -> Hashable:
    attributes = [ir.serde.serialize_attribute(item).SerializeToString() for item in node.attributes.values()]
    return node.domain, node.op_type, tuple(sorted(attributes)), len(node.outputs)


def _computation(node: ir.Node) -> Hashable:
    """Return a key that is equal for nodes that do the same to the same constants."""
    return _operation(node), tuple(map(_identity, node.inputs))


def _identity(value: ir.Value | None) -> Hashable:
    if value is None or value.const_value is None or value.dtype != ir.DataType.INT64 or _size(value) > 16:
        return value and name_of(value)
    return value.const_value.shape.numpy(), value.const_value.tobytes()  # Exporters repeat axes and shapes.
