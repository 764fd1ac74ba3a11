"""Cuts a graph into consecutive blocks of layers, at the places where the fewest tensors cross."""

from dataclasses import dataclass
from itertools import pairwise

import onnx_ir as ir

from quantmill import ops
from quantmill.graph.analysis.compared_tensors import fitted_names
from quantmill.graph.analysis.dataflow import Flow
from quantmill.graph.analysis.operands import weight_indices
from quantmill.graph.analysis.selections import held_names
from quantmill.graph.nodes import name_of, subgraphs
from quantmill.quantization import Plan

# Where a long skip leaves no clean cut, as in a U-Net, a block ends after at most this many layers.
_MAX_LAYERS = 8


@dataclass(frozen=True)
class Block:
    nodes: tuple[ir.Node, ...]
    outputs: tuple[str, ...]  # Those that its loss and SQNR are computed on.
    carried: tuple[str, ...]  # All that later blocks read: those outputs, skips, masks and shapes.
    held: tuple[str, ...] = ()  # Its selections and noise, which the quantized model takes from the float one.


def find_blocks(plan: Plan) -> list[Block]:
    """A residual or attention block stays whole, as its input crosses every place inside it."""
    model, fitted, held = plan.model.ir, fitted_names(plan.model.ir), held_names(plan.model.ir)
    nodes, last_read = needed_nodes(model.graph, fitted)
    layers = [index for index, node in enumerate(nodes) if _is_layer(plan, node)]
    flow = Flow(model)
    feeding = [
        value for index in layers for value in (*nodes[index].inputs, *nodes[index].outputs) if value is not None
    ]
    learned = flow.downstream(value for value in feeding if not value.is_initializer())
    signals = {name_of(value) for value in learned if value.dtype is None or value.dtype.is_floating_point()}
    signals.difference_update(held)
    live = {name_of(value) for value in model.graph.inputs} & last_read.keys()
    crossing = []  # After each node.
    for index, node in enumerate(nodes):
        live = {name for name in live.union(map(name_of, node.outputs)) if last_read.get(name, 0) > index}
        crossing.append(live)
    ends = _ends(layers, [len(names & signals) for names in crossing])
    blocks = []
    for start, end in zip([-1, *ends], ends, strict=False):
        own = nodes[start + 1 : end + 1]
        made = [name_of(value) for node in own for value in node.outputs]
        outputs = [name for name in made if name in fitted or (name in crossing[end] and name in signals)]
        own_held = tuple(name for name in made if name in held)
        blocks.append(Block(tuple(own), tuple(outputs), tuple(sorted(crossing[end])), own_held))
    return blocks


def with_inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for subgraph in subgraphs(node).values() for inner in subgraph.all_nodes())]


def _is_layer(plan: Plan, node: ir.Node) -> bool:
    return any(name_of(each) in plan.operations and weight_indices(each) for each in with_inner_nodes(node))


def needed_nodes(graph: ir.Graph, wanted: list[str]) -> tuple[list[ir.Node], dict[str, int]]:
    """Return the nodes that the wanted tensors need, and the position among them of each value's last consumer."""
    needed, reads = set(wanted), {}
    for node in reversed(graph):
        if needed.intersection(map(name_of, node.outputs)):
            reads[node] = [name_of(value) for value in (*node.inputs, *ops.outer_values(node)) if value is not None]
            needed.update(reads[node])
    nodes = list(reversed(reads))
    return nodes, {name: index for index, node in enumerate(nodes) for name in reads[node] if name}


def _ends(layers: list[int], widths: list[int]) -> list[int]:
    """Return the last node of each block. Of equal places the latest wins, so that a layer keeps its activation."""
    ends: list[int] = []
    waiting: list[int] = []

    def narrowest(places: list[int] | range) -> int:
        return min(reversed(places), key=widths.__getitem__)

    for layer, following in pairwise(layers):
        waiting.append(narrowest(range(layer, following)))
        if widths[waiting[-1]] <= 1 or len(waiting) == _MAX_LAYERS:
            ends.append(narrowest(waiting))
            waiting = [place for place in waiting if place > ends[-1]]
    return [*ends, len(widths) - 1] if widths else []
