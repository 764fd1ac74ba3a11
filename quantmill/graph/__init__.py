"""Loading a model, and the frozen graph that every stage reads."""

from quantmill.graph.interface import Interface, TensorSpec
from quantmill.graph.io.source import SourceModel, open_model
from quantmill.graph.io.writer import clone_model, save_onnx
from quantmill.graph.loader import load_model
from quantmill.graph.passes.opset_upgrade import convert_opset
from quantmill.graph.prepared import PreparedModel

__all__ = [
    "Interface",
    "PreparedModel",
    "SourceModel",
    "TensorSpec",
    "clone_model",
    "convert_opset",
    "load_model",
    "open_model",
    "save_onnx",
]
