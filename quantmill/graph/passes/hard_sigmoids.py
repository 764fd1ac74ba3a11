"""Hard sigmoids and hard swishes that an exporter wrote out as clip(x + 3, 0, 6) / 6."""

import math

import onnx_ir as ir

from quantmill.graph.editor import Editor, constant_of, input_at, is_op, nodes_of, only_consumer, operand, rank_of


def use_hard_sigmoids(model: ir.Model) -> None:
    """One pass over the tensor then does the work of three."""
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
