"""Divides a layer's input by a factor for each channel, at no cost where the op before it can take the factors."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from quantmill.graph.editor import Editor, constant_of, input_at, is_op, only_consumer, operand
from quantmill.graph.nodes import name_of

# The inputs that hold the gain and the shift.
_NORMS = {
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    "SkipLayerNormalization": (2, 3),
    "SkipSimplifiedLayerNormalization": (2,),
}


def is_free_to_divide(value: ir.Value, channels: int, consumers: Collection[ir.Node]) -> bool:
    return bool(_vectors(value, channels, consumers) or _gated_layer(value, channels, consumers))


def divide(editor: Editor, value: ir.Value, divisors: np.ndarray, consumers: list[ir.Node]) -> None:
    """The graph's layers are MatMulNBits by now."""
    hint, producer = f"{name_of(value)}_divisors", value.producer()
    if producer is not None and (indices := _vectors(value, len(divisors), consumers)):
        for index in indices:
            editor.set_constant(producer, index, np.asarray(constant_of(operand(producer, index))) / divisors, "scaled")
    elif (layer := _gated_layer(value, len(divisors), consumers)) and layer.op_type == "MatMulNBits":
        scales = editor.before(layer, "Div", [operand(layer, 2), editor.constant(hint, divisors[:, None])])
        layer.replace_input_with(2, scales)
    else:
        divided = editor.before(consumers[0], "Div", [value, editor.constant(hint, divisors)])
        for consumer in consumers:
            consumer.replace_input_with(0, divided)


def _sole_producer(value: ir.Value, consumers: Collection[ir.Node]) -> ir.Node | None:
    is_private = all(node in consumers or is_op(node, "Shape") for node in value.consumers())
    return value.producer() if is_private and value.index() == 0 and not value.is_graph_output() else None


def _vectors(value: ir.Value, channels: int, consumers: Collection[ir.Node]) -> list[int]:
    """Return the producer's constant inputs that its result is proportional to."""
    if (producer := _sole_producer(value, consumers)) is None:
        return []

    def is_vector(index: int) -> bool:
        tensor = operand(producer, index).const_value
        return tensor is not None and tuple(tensor.shape) == (channels,)

    if is_op(producer, "Mul"):
        return list(filter(is_vector, (0, 1)))[:1]
    indices = [index for index in _NORMS.get(producer.op_type, ()) if input_at(producer, index) is not None]
    return indices if all(map(is_vector, indices)) else []


def _gated_layer(value: ir.Value, channels: int, consumers: Collection[ir.Node]) -> ir.Node | None:
    """Return the linear half of a gated MLP."""
    if (producer := _sole_producer(value, consumers)) is None or not is_op(producer, "Mul"):
        return None
    layers = (side.producer() for side in producer.inputs if side is not None and only_consumer(side) is producer)
    return next((layer for layer in layers if layer is not None and _outputs_of(layer) == channels), None)


def _outputs_of(layer: ir.Node) -> int | None:
    if layer.op_type == "MatMulNBits":
        return layer.attributes["N"].as_int()
    weight = operand(layer, 1).const_value if is_op(layer, "MatMul") else None
    return None if weight is None else weight.shape.numpy()[-1]
