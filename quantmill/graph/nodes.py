"""Small questions about nodes and values."""

import onnx_ir as ir


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def bodies(node: ir.Node) -> dict[str, ir.Graph]:
    """Return the subgraphs of an If, Loop or Scan by attribute name."""
    return {name: value.as_graph() for name, value in node.attributes.items() if value.type == ir.AttributeType.GRAPH}
