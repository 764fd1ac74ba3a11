"""Sessions that also return the inner tensors on which a model is judged."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from quantmill.graph import clone_model, save_onnx
from quantmill.graph.walking import name_of
from quantmill.runtime import open_session


def session_exposing(model: ir.Model, inner: Sequence[str]) -> ort.InferenceSession:
    model = clone_model(model)
    values = {name_of(value): value for node in model.graph for value in node.outputs}
    model.graph.outputs.extend(values[name] for name in inner)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        save_onnx(model, Path(folder, "exposed.onnx"))
        return open_session(Path(folder, "exposed.onnx"))
