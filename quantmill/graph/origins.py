"""What a rewritten node was in the source, so that overrides can still use the source's names and op types."""

import onnx_ir as ir

from quantmill.graph.nodes import name_of

_NAME, _OP_TYPE = "quantmill.source_name", "quantmill.source_op_type"


def mark_origin(node: ir.Node, source: ir.Node) -> None:
    """Record that `node` does all or part of the work of `source`."""
    node.metadata_props.update({_NAME: source_name(source), _OP_TYPE: source_op_type(source)})


def source_name(node: ir.Node) -> str:
    return node.metadata_props.get(_NAME, name_of(node))


def source_op_type(node: ir.Node) -> str:
    return node.metadata_props.get(_OP_TYPE, node.op_type)
