"""Average pools that ONNX Runtime's integer kernel cannot run, though its optimizer hands them to it."""

import onnx_ir as ir

from quantmill.graph.editor import attribute, is_op, nodes_of, take_attribute


def simplify_pools(model: ir.Model) -> None:
    """Drop the attributes that change nothing, so that more pools fit the kernel."""
    for node in nodes_of(model, "AveragePool"):
        if set(attribute(node, "dilations", ())) <= {1}:
            take_attribute(node, "dilations")
        is_padded = any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "").startswith("SAME")
        if attribute(node, "ceil_mode") and not is_padded:
            take_attribute(node, "count_include_pad")


def breaks_integer_pool(node: ir.Node) -> bool:
    """The kernel refuses dilations, and takes the overhang of `ceil_mode` for padding."""
    counts_overhang = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    return is_op(node, "AveragePool") and bool("dilations" in node.attributes or counts_overhang)
