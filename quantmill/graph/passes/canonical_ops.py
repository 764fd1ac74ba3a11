"""Rewrites ops into the one form that targets recognize: MatMul, HardSigmoid and plain pools."""

import math

import numpy as np
import onnx_ir as ir

from quantmill.graph.analysis.operands import weight_indices
from quantmill.graph.editor import (
    Editor,
    attribute,
    constant_of,
    graph_of,
    input_at,
    is_op,
    nodes_of,
    only_consumer,
    operand,
    rank_of,
    retype,
    take_attribute,
)
from quantmill.graph.origins import mark_origin
from quantmill.graph.passes.shared_constants import is_matrix

_MIN_ROW_SPREAD = 2.0  # Under this, a factor for each row gains less than a bit.


def use_matmuls(model: ir.Model) -> None:
    """Rewrite an Einsum with a weight, and a Gemm whose weight comes first, as MatMul. Expects simplified Gemms."""
    editor = Editor(model)
    for node in nodes_of(model, "Einsum"):
        _from_einsum(editor, node)
    for node in nodes_of(model, "Gemm"):
        if is_matrix(operand(node, 0)) and operand(node, 1).const_value is None and input_at(node, 2) is None:
            for index, flag in enumerate(("transA", "transB")):
                if attribute(node, flag):
                    node.replace_input_with(index, editor.before(node, "Transpose", [operand(node, index)]))
            node.op_type = "MatMul"
            node.attributes.clear()


def _from_einsum(editor: Editor, node: ir.Node) -> None:
    """Handles a dense layer: some of the input's axes are summed over, and the weight's others take their place."""
    if len(node.inputs) != 2 or is_matrix(operand(node, 0)) == is_matrix(operand(node, 1)):
        return
    index = int(is_matrix(operand(node, 1)))
    source, weight, terms = operand(node, 1 - index), operand(node, index), _einsum_terms(node)
    read, stored, result = terms[1 - index], terms[index], terms[2]
    summed, made = "".join(a for a in read if a in stored), "".join(a for a in result if a in stored)
    kept = "".join(a for a in read if a in result)
    is_dense = summed and made and (sorted(kept + summed), sorted(summed + made)) == (sorted(read), sorted(stored))
    if not is_dense or "." in stored or len({*kept, *stored}) != len(kept + stored):
        return
    rank = rank_of(source) if "." in kept else len(read)
    if rank is None and (len(stored) > 2 or (read, result) != (kept + summed, kept + made)):
        return
    dots = 0 if rank is None else rank - len(read) + 1  # The axes that an ellipsis stands for.
    order, product = _order(stored, summed + made, 0), node.outputs[0]
    if read != kept + summed:
        source = editor.before(node, "Transpose", [source], perm=_order(read, kept + summed, dots))
    if result != kept + made:
        editor.append(product, "Transpose", perm=_order(kept + made, result, dots))
        product.shape = None
    if len(stored) == 2:
        weight = weight if order == [0, 1] else editor.before(node, "Transpose", [weight], perm=order)
    else:
        content, same = np.asarray(constant_of(weight)).transpose(order), [0] * (len(kept) - 1 + dots)
        matrix = np.ascontiguousarray(content).reshape(math.prod(content.shape[: len(summed)]), -1)
        weight = editor.constant(f"{node.name}_weight", matrix)
        if len(summed) > 1:
            source = editor.before(node, "Reshape", [source, _shape(editor, node, [*same, len(matrix)])])
        if len(made) > 1:
            editor.append(product, "Reshape", [_shape(editor, node, [*same, *content.shape[len(summed) :]])])
            product.shape = None
    node.replace_input_with(0, source)
    node.replace_input_with(1, weight)
    node.op_type = "MatMul"
    node.attributes.clear()


def _einsum_terms(node: ir.Node) -> list[str]:
    """Return the axes of each input and of the result, with one dot for an ellipsis."""
    inputs, arrow, result = attribute(node, "equation").replace(" ", "").replace("...", ".").partition("->")
    implied = sorted({axis for axis in inputs if axis == "." or (axis != "," and inputs.count(axis) == 1)})
    return [*inputs.split(","), result if arrow else "".join(implied)]


def _order(old: str, new: str, dots: int) -> list[int]:
    before, after = (term.replace(".", "".join(map(chr, range(dots)))) for term in (old, new))
    return [before.index(axis) for axis in after]


def _shape(editor: Editor, node: ir.Node, sizes: list[int]) -> ir.Value:
    return editor.constant(f"{node.name}_shape", np.array(sizes, np.int64))


def use_hard_sigmoids(model: ir.Model) -> None:
    """Fuse clip(x + 3, 0, 6) / 6. onnxscript's rule misses `* (1 / 6)`, and its HardSwish needs opset 14."""
    editor = Editor(model)
    for clip in nodes_of(model, "Clip"):
        source = _other_operand(operand(clip, 0).producer(), "Add", 3)
        bounds = [_number(input_at(clip, index)) for index in (1, 2)]
        if source is None or source.dtype != ir.DataType.FLOAT or bounds != [0, 6]:
            continue
        gate = only_consumer(clip.outputs[0])
        is_swish = gate is not None and is_op(gate, "Mul") and source in gate.inputs
        last = only_consumer(gate.outputs[0]) if gate is not None and is_swish else gate
        if last is not None and (_other_operand(last, "Div", 6) or _other_operand(last, "Mul", 1 / 6)):
            value = editor.before(last, "HardSigmoid", [source], alpha=1 / 6, beta=0.5)
            editor.absorb(last, editor.before(last, "Mul", [source, value]) if is_swish else value)


def _other_operand(node: ir.Node | None, op_type: str, number: float) -> ir.Value | None:
    """Return x, if the node is `x op number` and has the shape of x."""
    if node is None or not is_op(node, op_type):
        return None
    left, right = operand(node, 0), operand(node, 1)
    for value, constant in [(left, right)] if op_type == "Div" else [(left, right), (right, left)]:
        if math.isclose(_number(constant), number, rel_tol=1e-6) and (rank_of(constant) or 0) <= (rank_of(value) or 0):
            return value
    return None


def _number(value: ir.Value | None) -> float:
    content = constant_of(value)
    return float(content.item()) if content is not None and content.size == 1 else math.nan


def simplify_pools(model: ir.Model) -> None:
    """Drop the attributes that change nothing, so that more pools fit the kernel."""
    for node in nodes_of(model, "AveragePool"):
        if set(attribute(node, "dilations", ())) <= {1}:
            take_attribute(node, "dilations")
        is_padded = any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "").startswith("SAME")
        if attribute(node, "ceil_mode") and not is_padded:
            take_attribute(node, "count_include_pad")


def split_hard_swishes(model: ir.Model) -> None:
    editor = Editor(model)
    for node in nodes_of(model, "HardSwish"):
        sigmoid = editor.node("HardSigmoid", [operand(node, 0)], str(node.name), alpha=1 / 6, beta=0.5)
        graph_of(node).insert_before(node, sigmoid)
        mark_origin(sigmoid, node)
        retype(node, "Mul", [operand(node, 0), sigmoid.outputs[0]])


def split_batch_norms(model: ir.Model) -> None:
    """One that no layer took in becomes a Mul and an Add."""
    editor = Editor(model)
    for node in nodes_of(model, "BatchNormalization"):
        rank, found = rank_of(operand(node, 0)), [constant_of(value) for value in node.inputs[1:]]
        vectors = [item.reshape(-1, *[1] * ((rank or 2) - 2)) for item in found if item is not None]
        if rank is None or len(vectors) < 4 or len(node.outputs) > 1:
            continue
        gain, shift, mean, variance = vectors
        factor = gain / np.sqrt(variance + np.float32(attribute(node, "epsilon", 1e-5)))
        node.attributes.clear()
        retype(node, "Mul", [operand(node, 0), editor.constant(f"{node.name}_factor", factor)])
        editor.append(node.outputs[0], "Add", [editor.constant(f"{node.name}_shift", shift - mean * factor)])


def scale_embedding_rows(model: ir.Model) -> None:
    """Look up a factor for each row beside the row, for a kernel that has one scale for a whole table."""
    editor = Editor(model)
    for node in nodes_of(model, "Gather"):
        if weight_indices(node) != [0] or only_consumer(operand(node, 0)) is not node:
            continue
        table = np.asarray(constant_of(operand(node, 0)))
        peaks = np.abs(table).max(1, keepdims=True)
        if not np.isfinite(peaks.max()) or peaks.max() <= _MIN_ROW_SPREAD * np.median(peaks):
            continue
        factors = np.ceil(peaks / peaks.max() * 255).clip(1) / 255  # Exact in 8 bits, and in 16.
        editor.set_constant(node, 0, table / factors, "table")
        lookup = editor.node(
            "Gather", [editor.constant(f"{node.name}_factors", factors), operand(node, 1)], str(node.name)
        )
        graph_of(node).insert_before(node, lookup)
        mark_origin(lookup, node)
        editor.append(node.outputs[0], "Mul", lookup.outputs)


def pool_spatial_means(model: ir.Model) -> None:
    editor = Editor(model)
    for node in filter(_is_spatial_mean, nodes_of(model, "ReduceMean")):
        keeps_axes = attribute(node, "keepdims", 1)
        node.attributes.clear()
        retype(node, "GlobalAveragePool", node.inputs[:1])
        if not keeps_axes:
            editor.append(node.outputs[0], "Flatten")
            node.outputs[0].shape = None


def _is_spatial_mean(node: ir.Node) -> bool:
    rank, axes = rank_of(operand(node, 0)) or 0, attribute(node, "axes", constant_of(input_at(node, 1)))
    is_feature_map = rank > 3 and operand(node, 0).dtype == ir.DataType.FLOAT
    return is_feature_map and axes is not None and sorted(axis % rank for axis in axes) == list(range(2, rank))
