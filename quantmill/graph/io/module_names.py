"""Names the nodes of a PyTorch export after their modules, so that messages, reports and overrides do too."""

import ast
from collections.abc import Collection

import onnx_ir as ir

from quantmill.graph.nodes import NameSource, name_of

_SCOPES = "pkg.torch.onnx.name_scopes"  # The enclosing modules' paths, and then the traced node's name.
_EXPORTERS_NAME = "quantmill.exporters_name"
_FUSING = ("Conv", "ConvTranspose", "Gemm")
_LAYERS = (*_FUSING, "Gather", "MatMul")


def module_paths(model: ir.Model, parameters: Collection[str]) -> dict[ir.Node, str]:
    """A layer that the exporter may have fused with a BatchNorm has that one's scopes, so it goes by its weight."""
    paths = {}
    for node in model.graph.all_nodes():
        owners = [name_of(value).rpartition(".")[0] for value in node.inputs if value and value.name in parameters]
        scopes = ast.literal_eval(node.metadata_props.get(_SCOPES, "[]"))[:-1]
        candidates = [*owners, *scopes[-1:]] if node.op_type in _FUSING else [*scopes[-1:], *owners]
        if path := next(filter(None, candidates), None):
            paths[node] = path
    return paths


def name_after_modules(model: ir.Model, paths: dict[ir.Node, str]) -> None:
    """A module's layer, or its only node, is `path`. Its other nodes are `path/OpType`."""
    names, by_path = NameSource(model), dict[str, list[ir.Node]]()
    for node, path in paths.items():
        by_path.setdefault(path, []).append(node)
    for path, nodes in by_path.items():
        main = [node for node in nodes if len(nodes) == 1 or node.op_type in _LAYERS]
        is_leaf = not any(other.startswith(f"{path}.") for other in by_path)
        for node in nodes:
            node.metadata_props[_EXPORTERS_NAME] = name_of(node)
            node.name = names.fresh(path if is_leaf and main == [node] else f"{path}/{node.op_type}")


def exporters_name(node: ir.Node) -> str:
    """Return the name that torch.onnx gave the node, which overrides may still use."""
    return node.metadata_props.get(_EXPORTERS_NAME, name_of(node))
