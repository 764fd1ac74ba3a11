"""Variants of a model for ONNX Runtime: with inner tensors as outputs, or with kernels that cannot saturate."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from quantmill.graph import clone_model, save_onnx
from quantmill.graph.nodes import name_of
from quantmill.ort_session import open_session, session_options
from quantmill.stages.verify.processor import processor_saturates
from quantmill.stages.verify.unsigned_weights import make_weights_unsigned


def session_exposing(model: ir.Model, inner: Sequence[str], *, exact: bool = False) -> ort.InferenceSession:
    """With `exact`, no kernel saturates, and MatMulNBits does not round its float input."""
    model = exposing(model, inner)
    options = session_options()
    if exact:
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        if processor_saturates():
            make_weights_unsigned(model)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        save_onnx(model, Path(folder, "exposed.onnx"))
        return open_session(Path(folder, "exposed.onnx"), options)


def exposing(model: ir.Model, inner: Sequence[str]) -> ir.Model:
    model = clone_model(model)
    values = {name_of(value): value for node in model.graph for value in node.outputs}
    model.graph.outputs.extend(values[name] for name in inner if not values[name].is_graph_output())
    return model
