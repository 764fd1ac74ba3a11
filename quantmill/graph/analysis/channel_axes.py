"""Which axis of a tensor holds its channels."""

import onnx_ir as ir

from quantmill.graph.editor import is_op, rank_of

_REARRANGING = (
    "Einsum",
    "Flatten",
    "Gather",
    "Gemm",
    "MatMul",
    "Reshape",
    "Shape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


def channels_first(model: ir.Model) -> set[ir.Value]:
    """Return the tensors in a Conv's layout, whose channels are on axis 1. All others have them last."""
    pending = [node for node in model.graph.all_nodes() if is_op(node, "Conv", "ConvTranspose")]
    visited, found = set(pending), set[ir.Value]()
    while pending:
        node = pending.pop()
        for value in filter(None, (*node.inputs, *node.outputs)):
            if value not in found and not value.is_initializer() and (rank_of(value) or 3) > 2:
                found.add(value)
                nodes = {*value.consumers(), *filter(None, [value.producer()])} - visited
                visited |= nodes
                pending += [other for other in nodes if not is_op(other, *_REARRANGING)]
    return found
