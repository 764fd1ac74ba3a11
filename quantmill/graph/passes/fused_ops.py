"""Splits the com.microsoft ops of ONNX Runtime's optimizer into plain layers and what follows them.

The runtime fuses again what pays. A Gelu and the attention itself hold no weights, and stay fused.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from quantmill.graph.editor import (
    Editor,
    attribute,
    constant_of,
    graph_of,
    input_at,
    is_op,
    operand,
    rank_of,
    retype,
    set_attributes,
    take_attribute,
)
from quantmill.graph.nodes import name_of
from quantmill.graph.origins import mark_origin

CONTRIB = "com.microsoft"
_LAYER_NORM_OPSET = 17
_EPSILON = 1e-12  # The default of the fused normalizations.
_PARAMETERS = {
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "Selu": ("alpha", "gamma"),
    "ThresholdedRelu": ("alpha",),
}


def split_fused_ops(model: ir.Model) -> None:
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if node.domain == CONTRIB and node.op_type in _SPLITTERS:
            _SPLITTERS[node.op_type](editor, node)


def split_attention(model: ir.Model) -> None:
    """Attention becomes three projections and a MultiHeadAttention."""
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if (node.domain, node.op_type) == (CONTRIB, "Attention"):
            _attention(editor, node)


def _conv(editor: Editor, node: ir.Node) -> None:
    activation, numbers = take_attribute(node, "activation"), take_attribute(node, "activation_params", ())
    result, addend = node.outputs[0], input_at(node, 3)
    retype(node, "Conv", node.inputs[:3])
    result = result if addend is None else editor.append(result, "Add", [addend])
    if activation == "Clip":
        editor.append(result, "Clip", [_number(editor, node, bound) for bound in numbers])
    elif activation == "HardSwish":  # Which opset 13 lacks.
        product = editor.append(result, "Mul", [result]).producer()
        assert product is not None
        alpha, beta = numbers or (1 / 6, 0.5)
        product.replace_input_with(1, editor.before(product, "HardSigmoid", [result], alpha=alpha, beta=beta))
    elif activation:
        _activate(editor, result, activation, dict(zip(_PARAMETERS.get(activation, ()), numbers, strict=False)))


def _gemm(editor: Editor, node: ir.Node) -> None:
    activation = take_attribute(node, "activation")
    numbers = {name: take_attribute(node, f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    retype(node, "Gemm", node.inputs)
    if activation:
        wanted = _PARAMETERS.get(activation, ())
        _activate(editor, node.outputs[0], activation, {name: numbers[name] for name in wanted})


def _activate(editor: Editor, value: ir.Value, op_type: str, attributes: dict[str, float | None]) -> None:
    editor.append(value, op_type, (), **{name: number for name, number in attributes.items() if number is not None})


def _matmul(editor: Editor, node: ir.Node) -> None:
    orders = {}
    for index, side in enumerate("AB"):
        last, batch = attribute(node, f"trans{side}"), attribute(node, f"transBatch{side}")
        if last or batch:
            if (rank := rank_of(operand(node, index))) is None:
                return
            order = [*range(1, rank - 1), 0, rank - 1] if batch else list(range(rank))
            orders[index] = [*order[:-2], *order[-2:][::-1]] if last else order
    for index, order in orders.items():
        node.replace_input_with(index, editor.before(node, "Transpose", [operand(node, index)], perm=order))
    alpha = attribute(node, "alpha", 1.0)
    node.attributes.clear()
    retype(node, "MatMul", node.inputs)
    if alpha != 1:
        editor.append(node.outputs[0], "Mul", [_number(editor, node, alpha)])


def _bias_gelu(editor: Editor, node: ir.Node) -> None:
    """The integer product adds the bias for nothing."""
    if (bias := input_at(node, 1)) is not None:
        biased = editor.before(node, "Add", [operand(node, 0), bias])
        retype(node, "Gelu" if node.op_type == "BiasGelu" else node.op_type, [biased], CONTRIB)


def _silu(editor: Editor, node: ir.Node) -> None:
    if attribute(node, "alpha") == 1:
        node.attributes.clear()
        retype(node, "Mul", [operand(node, 0), editor.before(node, "Sigmoid", [operand(node, 0)])])


def _skip_layer_norm(editor: Editor, node: ir.Node) -> None:
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:3]):
        return
    if (bias := input_at(node, 4)) is not None:  # It is a layer's, and that layer may be on either side.
        index = int(not _is_product(operand(node, 0)) and _is_product(operand(node, 1)))
        node.replace_input_with(index, editor.before(node, "Add", [operand(node, index), bias]))
    total = editor.before(node, "Add", [operand(node, 0), operand(node, 1)])
    _normalize(editor, node, total, operand(node, 2), input_at(node, 3), {3: total})


def _is_product(value: ir.Value) -> bool:
    return (producer := value.producer()) is not None and producer.op_type == "MatMul"


def _embed_layer_norm(editor: Editor, node: ir.Node) -> None:
    ids, segments, mask, positions = (input_at(node, index) for index in (0, 1, 7, 8))
    assert ids is not None
    shape = editor.before(node, "Shape", [ids])
    if positions is None:
        length = editor.before(node, "Gather", [shape, _integers(editor, node, 1)])
        positions = editor.before(node, "Range", [_integers(editor, node, 0), length, _integers(editor, node, 1)])
    tables = [(operand(node, index), rows) for index, rows in ((2, ids), (3, positions), (4, segments)) if rows]
    lookups = [editor.node("Gather", inputs, name_of(node)) for inputs in tables]
    graph_of(node).insert_before(node, lookups)
    for lookup in lookups:
        mark_origin(lookup, node)
    total = reduce(lambda *terms: editor.before(node, "Add", terms), (lookup.outputs[0] for lookup in lookups))
    if mask is None:
        mask = editor.before(node, "ConstantOfShape", [shape], value=ir.tensor(np.zeros(1, np.int32)))
    lengths = editor.before(node, "ReduceSum", [mask, _integers(editor, node, [1])], keepdims=0)
    _normalize(editor, node, total, operand(node, 5), operand(node, 6), {1: lengths, 2: total})


def _normalize(
    editor: Editor, node: ir.Node, total: ir.Value, gain: ir.Value, shift: ir.Value | None, others: dict[int, ir.Value]
) -> None:
    """Turn the node into the layer normalization of `total`. `others` stand in for its further outputs."""
    for index, value in others.items():
        if index < len(node.outputs):
            editor.substitute(node.outputs[index], value)
    node.resize_outputs(1)
    epsilon = attribute(node, "epsilon", _EPSILON)
    node.attributes.clear()
    if editor.model.opset_imports[""] >= _LAYER_NORM_OPSET:
        retype(node, "LayerNormalization", [total, gain, shift])
        set_attributes(node, epsilon=epsilon)
        return
    # The form that the runtime fuses.
    centred = editor.before(node, "Sub", [total, editor.before(node, "ReduceMean", [total], axes=[-1])])
    squares = editor.before(node, "Pow", [centred, _number(editor, node, 2)])
    variance = editor.before(node, "ReduceMean", [squares], axes=[-1])
    deviation = editor.before(node, "Sqrt", [editor.before(node, "Add", [variance, _number(editor, node, epsilon)])])
    retype(node, "Mul", [editor.before(node, "Div", [centred, deviation]), gain])
    if shift is not None:
        editor.append(node.outputs[0], "Add", [shift])


def _attention(editor: Editor, node: ir.Node) -> None:
    weight, bias = constant_of(operand(node, 1)), constant_of(input_at(node, 2))
    is_constant = weight is not None and (bias is not None or input_at(node, 2) is None)
    if not is_constant or attribute(node, "do_rotary") or attribute(node, "past_present_share_buffer"):
        return
    assert weight is not None
    ends = np.cumsum(attribute(node, "qkv_hidden_sizes") or [weight.shape[1] // 3] * 3)[:-1]
    inputs: list[ir.Value | None] = []
    for index, role in enumerate(("query", "key", "value")):
        matrix = editor.constant(f"{operand(node, 1).name}_{role}", np.split(weight, ends, 1)[index].copy())
        product = editor.node("MatMul", [operand(node, 0), matrix], f"{node.name}_{role}")
        graph_of(node).insert_before(node, product)
        value = product.outputs[0]
        if bias is not None:
            part = editor.constant(f"{operand(node, 2).name}_{role}", np.split(bias, ends)[index].copy())
            value = editor.before(node, "Add", [value, part])
        inputs.append(value)
        mark_origin(product, node)
    inputs += [None, _key_mask(editor, node), input_at(node, 5)]
    if (past := input_at(node, 4)) is not None:
        inputs += [editor.before(node, "Gather", [past, _integers(editor, node, side)]) for side in (0, 1)]
    for name in node.attributes.keys() - {"mask_filter_value", "num_heads", "scale", "unidirectional"}:
        del node.attributes[name]
    retype(node, "MultiHeadAttention", inputs, CONTRIB)
    if len(node.outputs) > 1:
        _stack_present(editor, node)


def _key_mask(editor: Editor, node: ir.Node) -> ir.Value | None:
    """MultiHeadAttention takes neither a mask of one column, which hides nothing, nor starts after the lengths."""
    mask, past = input_at(node, 3), input_at(node, 4)
    if mask is None or (mask.shape is not None and mask.shape[1:] == (1,)):
        return None
    if rank_of(mask) != 1 or is_op(mask.producer(), "ReduceSum"):
        return mask

    def op(op_type: str, *operands: ir.Value | int | list[int], **attributes: Any) -> ir.Value:
        inputs = [item if isinstance(item, ir.Value) else _integers(editor, node, item) for item in operands]
        return editor.before(node, op_type, inputs, **attributes)

    shape = op("Shape", operand(node, 0))
    length = op("Gather", shape, 1)
    length = length if past is None else op("Add", length, op("Gather", op("Shape", past), 3))
    rows = op("Reshape", mask, op("Concat", [-1], op("Gather", shape, [0]), [1], axis=0))
    bounds = op("Pad", op("Cast", rows, to=int(ir.DataType.INT64)), [0, 0, 0, 1, 0, 0])  # Without starts, they are 0.
    positions = op("Range", 0, length, 1)
    before_end, before_start = (op("Less", positions, op("Gather", bounds, row)) for row in (0, 1))
    return op("Cast", op("And", before_end, op("Not", before_start)), to=int(ir.DataType.INT32))


def _stack_present(editor: Editor, node: ir.Node) -> None:
    node.resize_outputs(3)
    node.outputs[2].name = editor.names.fresh(f"{node.name}_present_value")
    axes = _integers(editor, node, [0])
    values = editor.node("Unsqueeze", [node.outputs[2], axes], name_of(node))
    keys = editor.append(node.outputs[1], "Unsqueeze", [axes])
    graph_of(node).insert_after(node, values)
    editor.append(keys, "Concat", [values.outputs[0]], axis=0)


def _number(editor: Editor, node: ir.Node, number: float) -> ir.Value:
    dtype = (node.outputs[0].dtype or ir.DataType.FLOAT).numpy()
    return editor.constant(f"{node.name}_constant", np.array(number, dtype))


def _integers(editor: Editor, node: ir.Node, numbers: int | list[int]) -> ir.Value:
    return editor.constant(f"{node.name}_constant", np.array(numbers, np.int64))


_SPLITTERS: dict[str, Callable[[Editor, ir.Node], None]] = {
    "BiasGelu": _bias_gelu,
    "EmbedLayerNormalization": _embed_layer_norm,
    "FastGelu": _bias_gelu,
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "QuickGelu": _silu,
    "SkipLayerNormalization": _skip_layer_norm,
    "TransposeMatMul": _matmul,
}
