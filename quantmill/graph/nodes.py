"""Names and traversal of nodes and values. Names are unique across a graph and all its subgraphs."""

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def subgraphs(node: ir.Node) -> dict[str, ir.Graph]:
    """Return the subgraphs of an If, Loop or Scan by attribute name."""
    return {name: value.as_graph() for name, value in node.attributes.items() if value.type == ir.AttributeType.GRAPH}


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    """Yield every value once: the model's inputs and outputs first, and a graph before its subgraphs."""
    values = [*model.graph.inputs, *model.graph.outputs]
    for graph in model.graphs():
        values += [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    return iter(dict.fromkeys(values))


class NameSource:
    """Hands out names that no node or value of the model had, and never the same one twice."""

    def __init__(self, model: ir.Model) -> None:
        self._taken = {"", *map(name_of, all_values(model)), *map(name_of, model.graph.all_nodes())}
        self._clashes: Counter[str] = Counter()

    def fresh(self, hint: str) -> str:
        """Return `hint` itself if it is free, or else `hint` with a number."""
        name = hint
        while name in self._taken:
            self._clashes[hint] += 1
            name = f"{hint}_{self._clashes[hint]}"
        self._taken.add(name)
        return name


def name_uniquely(model: ir.Model) -> None:
    """Name what has no name, and rename all but the first of the nodes, or values, that share one.

    onnx-ir's NameFixPass lets sibling subgraphs repeat a name, but a plan is keyed by name across the whole model.
    """
    names = NameSource(model)
    seen: set[str] = {""}
    for node in model.graph.all_nodes():
        if name_of(node) in seen:
            node.name = names.fresh(node.name or node.op_type)
        seen.add(name_of(node))
    seen = {""}
    for value in all_values(model):
        if name_of(value) in seen:
            value.name = names.fresh(value.name or f"{name_of(value.producer() or value)}_output")
        seen.add(name_of(value))
