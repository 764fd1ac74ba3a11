"""Removes from a graph what no runtime reads."""

import onnx_ir as ir

from quantmill.graph.nodes import all_values

# The keys under which quantmill, torch.onnx and onnxscript note where a node came from.
_PROVENANCE = ("quantmill.", "pkg.", "namespace")


def strip_annotations(model: ir.Model, keeps_shapes: bool = False) -> None:
    """The model's own metadata stays, and so does what it declares of its inputs and outputs.

    The runtime infers the rest. Given more, it forms SkipLayerNormalization, which is slower than its parts.
    """
    interface = {*model.graph.inputs, *model.graph.outputs}
    inner = [value for value in all_values(model) if value not in interface]
    for notes in (
        *(node.metadata_props for node in model.graph.all_nodes()),
        *(value.metadata_props for value in inner),
    ):
        for key in [key for key in notes if key.startswith(_PROVENANCE)]:
            del notes[key]
    for value in inner if not keeps_shapes else ():
        if value.graph is model.graph:
            value.type = value.shape = None
