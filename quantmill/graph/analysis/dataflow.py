"""Which values depend on which, through If, Loop and Scan subgraphs too."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from quantmill import ops
from quantmill.graph.nodes import subgraphs


class Edge(NamedTuple):
    """The content of `source` reaches `target` through `node`."""

    source: ir.Value
    node: ir.Node
    role: ops.Role
    target: ir.Value


def _always(edge: Edge) -> bool:
    return True


class Flow:
    def __init__(self, model: ir.Model) -> None:
        self.nodes = list(model.graph.all_nodes())
        self.edges = [edge for node in self.nodes for edge in _edges(node)]
        self._leaving: dict[ir.Value, list[Edge]] = defaultdict(list)
        self._arriving: dict[ir.Value, list[Edge]] = defaultdict(list)
        for edge in self.edges:
            self._leaving[edge.source].append(edge)
            self._arriving[edge.target].append(edge)

    def downstream(self, starts: Iterable[ir.Value], crosses: Callable[[Edge], bool] = _always) -> set[ir.Value]:
        """Return `starts` and all that they reach along the edges that `crosses` accepts."""
        return _reach(starts, lambda value: (edge.target for edge in self._leaving[value] if crosses(edge)))

    def upstream(self, starts: Iterable[ir.Value], crosses: Callable[[Edge], bool] = _always) -> set[ir.Value]:
        """Return `starts` and all that reaches them along the edges that `crosses` accepts."""
        return _reach(starts, lambda value: (edge.source for edge in self._arriving[value] if crosses(edge)))


def _edges(node: ir.Node) -> Iterator[Edge]:
    inner = subgraphs(node).values()
    targets = [*node.outputs, *(value for subgraph in inner for value in subgraph.inputs)]
    sources = list(zip(node.inputs, ops.roles_of(node), strict=True))
    sources += [(value, ops.Role.DATA) for subgraph in inner for value in subgraph.outputs]
    for source, role in sources:
        if source is not None and role is not ops.Role.MEASURED:
            yield from (Edge(source, node, role, target) for target in targets)


def _reach(starts: Iterable[ir.Value], step: Callable[[ir.Value], Iterable[ir.Value]]) -> set[ir.Value]:
    reached = set(starts)
    pending = list(reached)
    while pending:
        for value in step(pending.pop()):
            if value not in reached:
                reached.add(value)
                pending.append(value)
    return reached
