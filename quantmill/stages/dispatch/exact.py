"""The values that must not be rounded, decided by what they feed and not by their type."""

import onnx_ir as ir

from quantmill.graph.analysis.dataflow import Edge, Flow
from quantmill.graph.analysis.operands import weight_indices
from quantmill.ops import Role

# These rank or compare scores, which tolerate noise. Without this stop, a detector would be exact from end to end.
_DECISIONS = {
    *("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK"),
    *("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"),
}


def exact_values(flow: Flow) -> set[ir.Value]:
    """Return what feeds a shape, an index or a mask, back to the nearest layer or decision."""

    def must_be_exact_too(edge: Edge) -> bool:
        return edge.node.op_type not in _DECISIONS and not weight_indices(edge.node)

    operands = (edge.source for edge in flow.edges if edge.role in (Role.SHAPE, Role.INDEX, Role.MASK))
    return flow.upstream(operands, must_be_exact_too)
