"""A decoder's float32 graph, with its weights left on disk."""

from pathlib import Path

import onnx_ir as ir

from quantmill.chat.feeds import BRANCH
from quantmill.graph.editor import Editor, nodes_of, operand
from quantmill.graph.io.reader import read_model
from quantmill.graph.nodes import subgraphs
from quantmill.graph.passes.dead_code import prune, remove_dead_code
from quantmill.graph.passes.normal_form import normalize
from quantmill.graph.passes.shared_constants import tie_embeddings
from quantmill.graph.passes.upcast import convert_to_float32


def read_float(path: Path) -> ir.Model:
    model = read_model(path)
    convert_to_float32(model)
    normalize(model)
    prune(model)
    tie_embeddings(model)
    remove_dead_code(model)
    for node in model.graph.all_nodes():
        if node.op_type.startswith("Skip"):  # `normalize` names the statistics, which would then be computed.
            for value in node.outputs[1:3]:
                value.name = value.name if value.uses() else ""
    return model


def read_prompt_graph(path: Path) -> ir.Model:
    """Of a merged export, return only the branch that takes a prompt."""
    model = read_float(path)
    editor = Editor(model)
    for node in nodes_of(model, "If"):
        if node.graph is model.graph and operand(node, 0).name == BRANCH:
            branch = subgraphs(node)["else_branch"]
            inner, results = list(branch), list(branch.outputs)
            branch.outputs.clear()
            branch.remove(inner)
            model.graph.insert_before(node, inner)
            editor.bypass(node, results)
    remove_dead_code(model)
    return model
