"""Replaces the stored cosines and sines of rotary embeddings by their formula, which the runtime folds on loading.

They take 2 MB for a context of 8,192 tokens, and 33 MB for one of 131,072.
"""

import numpy as np
import onnx_ir as ir

from quantmill.graph.editor import Editor, input_at
from quantmill.graph.nodes import name_of
from quantmill.graph.passes.fused_ops import CONTRIB

_COSINE_INPUT = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}
_TOLERANCE = 1e-5


def compute_rotary_tables(model: ir.Model) -> None:
    """Tables that the formula does not give again stay as they are."""
    editor, graph = Editor(model), model.graph
    places = ((node, _COSINE_INPUT.get(node.op_type)) for node in graph.all_nodes() if node.domain == CONTRIB)
    for cos, sin in dict.fromkeys((input_at(node, at), input_at(node, at + 1)) for node, at in places if at):
        if cos is None or sin is None or cos.const_value is None or sin.const_value is None:
            continue
        if (found := _formula(cos.const_value.numpy() + 1j * sin.const_value.numpy())) is None:
            continue
        first, length = graph[0], cos.const_value.shape[0]
        frequencies, amplitude, start, end, step, axes = (
            editor.constant(f"{name_of(cos)}_term", np.asarray(term))
            for term in (*found, *np.array([0, length, 1], np.float32), np.array([-1, 1]))
        )
        positions = editor.before(first, "Reshape", [editor.before(first, "Range", [start, end, step]), axes])
        angles = editor.before(first, "Mul", [positions, frequencies])
        for table, op_type in ((cos, "Cos"), (sin, "Sin")):
            table.replace_all_uses_with(
                editor.before(first, "Mul", [editor.before(first, op_type, [angles]), amplitude])
            )


def _formula(table: np.ndarray) -> tuple[np.ndarray, np.float32] | None:
    """Return the frequencies and the amplitude. A fit over all positions finds each float32 to its last bit."""
    if table.ndim != 2 or len(table) < 2:
        return None
    positions, amplitude = np.arange(len(table), dtype=np.float64), np.float32(table[0, 0].real)
    angles = np.unwrap(np.angle(table.astype(np.complex128)), axis=0)
    frequencies = (positions @ angles / (positions @ positions)).astype(np.float32)
    again = amplitude * np.exp(1j * np.outer(positions.astype(np.float32), frequencies))
    return (frequencies, amplitude) if np.abs(again - table).max() <= _TOLERANCE else None
