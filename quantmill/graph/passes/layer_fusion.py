"""Folds BatchNorm, per-channel arithmetic and Pad into Conv, ConvTranspose and Gemm.

onnxscript's rules build a new node, which loses the name that overrides refer to. Its Pad rule keeps the name, but runs
onnx-ir's dead-code pass over the whole model, which dead_code.py explains is unsuitable.
"""

import numpy as np
import onnx_ir as ir

from quantmill.graph.editor import (
    Editor,
    attribute,
    constant_of,
    input_at,
    is_op,
    nodes_of,
    only_consumer,
    operand,
    rank_of,
    replace_input,
    set_attributes,
    take_attribute,
)

Affine = tuple[np.ndarray, np.ndarray]  # A scale and a shift for each output channel, in float64.


def simplify_gemms(model: ir.Model) -> None:
    """Leave every Gemm with alpha = beta = 1, and a constant bias of shape (N,) or none."""
    editor = Editor(model)
    for node in nodes_of(model, "Gemm"):
        alpha, beta = take_attribute(node, "alpha", 1.0), take_attribute(node, "beta", 1.0)
        result, addend = node.outputs[0], input_at(node, 2)
        dtype = (result.dtype or ir.DataType.FLOAT).numpy()
        if alpha != 1:
            result = editor.append(result, "Mul", [editor.constant(f"{node.name}_alpha", np.array(alpha, dtype))])
        if addend is None:
            continue
        content = constant_of(addend)
        bias = _per_channel(content, _channels(node), rank=2)
        if bias is not None and content is not None and alpha == 1:
            if beta != 1 or content.shape != bias.shape:
                editor.set_constant(node, 2, (bias * beta).astype(dtype), "bias")
            continue
        if beta != 1 and content is not None:
            addend = editor.constant(f"{node.name}_addend", (content * beta).astype(dtype))
        elif beta != 1:
            addend = editor.before(node, "Mul", [addend, editor.constant(f"{node.name}_beta", np.array(beta, dtype))])
        editor.append(result, "Add", [addend])
        replace_input(node, 2, None)
        node.resize_inputs(2)


def fold_into_layers(model: ir.Model) -> None:
    """Fold BatchNorm and constant per-channel arithmetic into the layer before them."""
    editor = Editor(model)
    for layer in nodes_of(model, "Conv", "ConvTranspose", "Gemm", "MatMul"):
        if is_op(layer, "MatMul") and any(rank_of(operand(layer, index)) != 2 for index in (0, 1)):
            continue
        while (follower := only_consumer(layer.outputs[0])) is not None and follower.graph is layer.graph:
            affine = _as_affine(follower, layer)
            if affine is None or not _apply(editor, layer, *affine):
                break
            editor.absorb(follower, layer.outputs[0])


def _channels(layer: ir.Node) -> int | None:
    shape = operand(layer, 1).shape
    size = None if shape is None else shape[_channel_axis(layer)]
    if not isinstance(size, int):
        return None
    return size * attribute(layer, "group", 1) if is_op(layer, "ConvTranspose") else size


def _channel_axis(layer: ir.Node) -> int:
    return 0 if is_op(layer, "Conv") or attribute(layer, "transB") else 1


def _per_channel(content: np.ndarray | None, channels: int | None, rank: int) -> np.ndarray | None:
    """Return one number a channel, if `content` broadcasts against a layer's output along the channels only."""
    if content is None or channels is None or content.ndim > rank:
        return None
    shape = (1,) * (rank - content.ndim) + content.shape
    if content.size != shape[1] or content.size not in (1, channels):
        return None
    return np.broadcast_to(content.reshape(-1), channels).astype(np.float64)


def _as_affine(node: ir.Node, layer: ir.Node) -> Affine | None:
    channels, rank, result = _channels(layer), rank_of(operand(layer, 1)), layer.outputs[0]
    if channels is None or rank is None:
        return None
    if is_op(node, "BatchNormalization"):
        return _batch_norm_as_affine(node, channels)
    if not is_op(node, "Add", "Sub", "Mul", "Div"):
        return None
    first = node.inputs[0] is result
    other = _per_channel(constant_of(node.inputs[1 if first else 0]), channels, rank)
    if other is None or (is_op(node, "Div") and not (first and other.all())):
        return None
    ones, zeros = np.ones(channels), np.zeros(channels)
    if is_op(node, "Add"):
        return ones, other
    if is_op(node, "Sub"):
        return (ones, -other) if first else (-ones, other)
    return (other if is_op(node, "Mul") else 1 / other), zeros


def _batch_norm_as_affine(node: ir.Node, channels: int) -> Affine | None:
    parts = [part for part in map(constant_of, node.inputs[1:]) if part is not None and part.shape == (channels,)]
    if len(parts) != 4 or len(node.outputs) > 1 or attribute(node, "training_mode"):
        return None
    gain, bias, mean, variance = (part.astype(np.float64) for part in parts)
    scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    return scale, bias - mean * scale


def _apply(editor: Editor, layer: ir.Node, scale: np.ndarray, shift: np.ndarray) -> bool:
    """Fold the scale and shift into the layer, and tell whether that was possible."""
    weight, bias = operand(layer, 1), input_at(layer, 2)
    old_bias = np.zeros_like(shift) if bias is None else constant_of(bias)
    if old_bias is None or weight.dtype != ir.DataType.FLOAT or not np.isfinite([scale, shift]).all():
        return False
    if attribute(layer, "alpha", 1.0) != 1 or attribute(layer, "beta", 1.0) != 1 or old_bias.shape != shift.shape:
        return False
    if (scale != 1).any():
        content = constant_of(weight)
        if content is None or only_consumer(weight) is None:  # A shared weight stays one tensor.
            return False
        editor.set_constant(layer, 1, _scaled(layer, content, scale.astype(np.float32)), "weight")
    if bias is not None or shift.any() or (scale == 1).all():
        editor.set_constant(layer, 2, (old_bias * scale + shift).astype(np.float32), "bias")
        layer.op_type = "Gemm" if is_op(layer, "MatMul") else layer.op_type
    return True


def _scaled(layer: ir.Node, weight: np.ndarray, scale: np.ndarray) -> np.ndarray:
    if is_op(layer, "ConvTranspose"):  # Its weight is (groups x inputs of a group, outputs of a group, ...).
        groups = attribute(layer, "group", 1)
        grouped = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
        return (grouped * scale.reshape(groups, 1, -1, 1)).reshape(weight.shape)
    return weight * scale.reshape([-1 if axis == _channel_axis(layer) else 1 for axis in range(weight.ndim)])


def fold_pads(model: ir.Model) -> None:
    """Let a Conv do the zero padding that a Pad did for it."""
    for conv in nodes_of(model, "Conv"):
        pad, rank = operand(conv, 0).producer(), rank_of(operand(conv, 1))
        if pad is None or rank is None or attribute(conv, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            continue
        amounts = _zero_padding(pad, rank)
        if amounts is not None and (amounts >= 0).all() and not amounts[:, :2].any():
            take_attribute(conv, "auto_pad")
            set_attributes(conv, pads=(amounts[:, 2:].reshape(-1) + attribute(conv, "pads", 0)).tolist())
            conv.replace_input_with(0, operand(pad, 0))


def _zero_padding(node: ir.Node, rank: int) -> np.ndarray | None:
    """Return the zeros that a Pad puts before (row 0) and after (row 1) each axis."""
    if not is_op(node, "Pad") or attribute(node, "mode", "constant") != "constant":
        return None
    pads = constant_of(input_at(node, 1))
    fill = np.zeros(()) if input_at(node, 2) is None else constant_of(node.inputs[2])
    axes = np.arange(rank) if input_at(node, 3) is None else constant_of(node.inputs[3])
    if pads is None or fill is None or axes is None or fill.any():
        return None
    amounts = np.zeros((2, rank), np.int64)
    amounts[:, axes] = pads.reshape(2, -1)
    return amounts
