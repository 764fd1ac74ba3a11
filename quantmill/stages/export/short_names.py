"""Shortens the names that export added, where they would make a small file larger than the float one."""

from collections.abc import Iterable

import onnx_ir as ir

from quantmill.graph import clone_model
from quantmill.graph.editor import rank_of
from quantmill.graph.io.annotations import strip_annotations
from quantmill.graph.io.writer import skeleton_of
from quantmill.graph.nodes import NameSource, all_values, name_of

_MAX_NODE_BYTES = 1000  # Where the weights save more for each node, nothing needs measuring.


def shorten_names(exported: ir.Model, in_float: ir.Model) -> None:
    """The least telling names go first: those of tensors, then of nodes, then of scales. Weights keep theirs."""
    nodes = list(exported.graph.all_nodes())
    if _weight_bytes(in_float) - _weight_bytes(exported) > _MAX_NODE_BYTES * len(nodes):
        return
    own = {*map(name_of, all_values(in_float)), *map(name_of, in_float.graph.all_nodes())}
    values = [value for value in all_values(exported) if value.name not in own]
    groups: list[list[ir.Value] | list[ir.Node]] = [
        [value for value in values if not value.is_initializer()],
        [node for node in nodes if node.name not in own],
        [value for value in values if value.is_initializer() and rank_of(value) in (0, 1)],
    ]
    limit, names = _least_size(in_float), NameSource(exported)
    for group in groups:
        if _size(exported) <= limit:
            return
        for item in group:
            item.name = names.fresh("q")


def _least_size(in_float: ir.Model) -> int:
    """The source may have had no annotations, and no names on its nodes."""
    model = clone_model(in_float)
    strip_annotations(model)
    for node in model.graph.all_nodes():
        node.name = None
    return _size(model)


def _size(model: ir.Model) -> int:
    skeleton, weights = skeleton_of(model)
    return skeleton.ByteSize() + _bytes(weights.values())


def _weight_bytes(model: ir.Model) -> int:
    return _bytes(value.const_value for value in model.graph.initializers.values())


def _bytes(tensors: Iterable[ir.TensorProtocol | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
