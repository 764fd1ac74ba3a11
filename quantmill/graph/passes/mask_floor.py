"""Gives attention masks a floor that an integer or a float16 can hold, in place of -3.4e38 or minus infinity."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from quantmill import ops, ort_session
from quantmill.graph.analysis.attention_masks import Masking, mask_values, maskings
from quantmill.graph.editor import Editor, attribute, constant_of, is_op, nodes_of, operand, set_attributes
from quantmill.graph.io.writer import clone_model, lean_options, skeleton_of
from quantmill.graph.nodes import name_of

HIDING = 1000.0  # A number of this size in a mask is there to hide a score.
_MIN_DEPTH = 100.0
_DEPTH_IN_PEAKS = 3.0  # Two bring the highest score down to the lowest. The third is for other samples.


def floor_masks_for_integers(model: ir.Model, probe: Mapping[str, Any] | None) -> None:
    """The floor shares a scale with the scores, so it is only as deep as those on `probe` demand."""
    found = maskings(model)
    peak = _peak_score(model, found, probe) if found and probe is not None else 0.0
    floor_masks(model, depth := max(_MIN_DEPTH, round(_DEPTH_IN_PEAKS * peak)))
    editor = Editor(model)
    for item in found:
        if is_op(item.node, "Add") and _is_fed(item.mask):
            bounds = [editor.constant(f"{item.node.name}_floor", np.array(end, np.float32)) for end in (-depth, depth)]
            item.node.replace_input_with(item.port, editor.before(item.node, "Clip", [item.mask, *bounds]))
    _drop_nan_guards(editor)


def floor_masks(model: ir.Model, depth: float, keeps_infinity: bool = False) -> None:
    """Bring the constants that hide scores to the magnitude `depth`."""
    found, editor = maskings(model), Editor(model)
    values, nodes = mask_values(model, found), {item.node for item in found}
    for value in sorted(values, key=name_of):
        producer = value.producer()
        if producer is not None and is_op(producer, "ConstantOfShape"):
            if (fill := attribute(producer, "value")) is not None and (
                new := _floored(fill.numpy(), depth, keeps_infinity)
            ) is not None:
                set_attributes(producer, value=ir.tensor(new))
        elif (content := constant_of(value)) is not None and (
            new := _floored(content, depth, keeps_infinity)
        ) is not None:
            floored = editor.constant(f"{value.name}_floored", new)
            for node, index in list(value.uses()):
                if node in nodes or node.outputs[0] in values:
                    node.replace_input_with(index, floored)


def _floored(content: np.ndarray, depth: float, keeps_infinity: bool) -> np.ndarray | None:
    hides = (np.abs(content) >= max(HIDING, depth)) & ~(np.isinf(content) & keeps_infinity)
    return np.where(hides, np.copysign(depth, content), content).astype(content.dtype) if hides.any() else None


def _is_fed(mask: ir.Value) -> bool:
    while (producer := mask.producer()) is not None and ops.is_passive(producer):
        mask = operand(producer, 0)
    return mask.is_graph_input()


def _peak_score(model: ir.Model, found: list[Masking], probe: Mapping[str, Any]) -> float:
    masked = {item.node.outputs[0] for item in found}
    names = {item.scores.name for item in found if item.scores not in masked}
    model = clone_model(model)
    if not (scores := [value for node in model.graph for value in node.outputs if value.name in names]):
        return 0.0
    model.graph.outputs[:] = scores
    proto, weights = skeleton_of(model)
    session = ort_session.open_session(proto.SerializeToString(), lean_options())
    results = session.run(None, {**probe, **{name: tensor.numpy() for name, tensor in weights.items()}})
    return max(float(sizes[sizes < HIDING].max(initial=0)) for sizes in map(np.abs, results))


def _drop_nan_guards(editor: Editor) -> None:
    """torch zeroes the rows that minus infinity hides wholly. With a floor, a Softmax gives no NaN."""
    for node in nodes_of(editor.model, "Where"):
        test, kept = operand(node, 0).producer(), operand(node, 2)
        if test is not None and is_op(test, "IsNaN") and test.inputs[0] is kept and is_op(kept.producer(), "Softmax"):
            editor.bypass(node, [kept])
