"""Loading a model, and the frozen graph that every stage reads."""

from quantmill.graph.interface import Interface, TensorSpec
from quantmill.graph.loading import load_model
from quantmill.graph.naming import NameSource
from quantmill.graph.opsets import convert_opset
from quantmill.graph.prepared import PreparedModel
from quantmill.graph.saving import clone_model, save_onnx
from quantmill.graph.source import SourceModel, open_model

__all__ = [
    "Interface",
    "NameSource",
    "PreparedModel",
    "SourceModel",
    "TensorSpec",
    "clone_model",
    "convert_opset",
    "load_model",
    "open_model",
    "save_onnx",
]
