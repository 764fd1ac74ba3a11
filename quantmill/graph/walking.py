"""Small questions about nodes and values."""

import onnx_ir as ir


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def bodies(node: ir.Node) -> dict[str, ir.Graph]:
    """Return the subgraphs of an If, Loop or Scan by attribute name."""
    return {name: value.as_graph() for name, value in node.attributes.items() if value.type == ir.AttributeType.GRAPH}


def values_read(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs and everything that its bodies read or return."""
    values = [value for value in node.inputs if value is not None]
    for body in bodies(node).values():
        values += [value for inner in body for value in values_read(inner)]
        values += body.outputs
    return values


def names_read(node: ir.Node) -> set[str]:
    return {name_of(value) for value in values_read(node)}
