"""The interpreter: runs a graph, or a block of it, node by node."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.graph.nodes import name_of, subgraphs

Compute = Callable[[Sequence[Any]], Sequence[Any]]
# Wraps each node: it gets the node, its inputs and its float function, and returns the outputs.
Interceptor = Callable[[ir.Node, list[Any], Compute], Sequence[Any]]

_NEVER_MOVED = ops.Role.SHAPE, ops.Role.MEASURED


def compute_plainly(node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
    return compute(inputs)


@dataclass(frozen=True)
class _Operation:
    """What running a node takes, in whichever block it runs."""

    kernel: ops.Kernel
    movable: tuple[bool, ...]
    subgraphs: dict[str, ir.Graph]
    outer_values: tuple[ir.Value, ...]


@dataclass(frozen=True)
class _Step:
    node: ir.Node
    operation: _Operation
    kept: tuple[str | None, ...]  # For each output, its name if anything will read it.
    last_uses: tuple[str, ...]


class GraphRunner:
    """Keeps no state of a run, so runs may nest or overlap."""

    def __init__(self, model: ir.Model, device: torch.device, parameter: Callable[[ir.Value], Any]) -> None:
        self._model = model
        self._device = device
        self._parameter = parameter
        self._operations: dict[ir.Node, _Operation] = {}
        self._producers: dict[int, dict[str, tuple[int, ir.Node]]] = {}
        self._schedules: dict[tuple[int, frozenset[str], tuple[str, ...]], list[_Step]] = {}

    def run(
        self, feed: Mapping[str, Any], wanted: Sequence[str], interceptor: Interceptor = compute_plainly
    ) -> list[Any]:
        """Return the values named in `wanted`, running only the nodes between them and `feed`."""
        return self._run_graph(self._model.graph, ChainMap(dict(feed)), wanted, interceptor)

    def _run_graph(
        self, graph: ir.Graph, values: ChainMap, wanted: Sequence[str], interceptor: Interceptor
    ) -> list[Any]:
        local = values.maps[0]
        for step in self._schedule(graph, local.keys(), wanted):
            inputs = [None if value is None else self._read(value, values) for value in step.node.inputs]
            outputs = interceptor(step.node, inputs, partial(self._compute, step, values, interceptor))
            local.update((name, output) for name, output in zip(step.kept, outputs, strict=False) if name)
            del inputs, outputs
            for name in step.last_uses:
                local.pop(name, None)
        return [values[name] if name in values else self._read(_unproduced(graph, name), values) for name in wanted]

    def _read(self, value: ir.Value, values: ChainMap) -> Any:
        name = name_of(value)
        for scope in values.maps:  # A ChainMap's own look-ups take longer than a small op.
            if name in scope:
                return scope[name]
        if value.is_initializer():
            return self._parameter(value)
        if not name:
            return None
        raise KeyError(f"The block needs '{name}', which was not fed.")

    def _compute(self, step: _Step, values: ChainMap, interceptor: Interceptor, inputs: Sequence[Any]) -> Sequence[Any]:
        operation = step.operation
        callables = {
            name: partial(self._run_subgraph, subgraph, values, interceptor)
            for name, subgraph in operation.subgraphs.items()
        }
        outer = [self._read(value, values) for value in operation.outer_values]
        try:
            return operation.kernel([*self._on_one_device(operation, inputs), *outer], callables)
        except Exception as error:
            error.add_note(f"Raised by the {step.node.op_type} node '{name_of(step.node)}'.")
            raise

    def _run_subgraph(self, subgraph: ir.Graph, outer: ChainMap, interceptor: Interceptor, *inputs: Any) -> list[Any]:
        values = outer.new_child(dict(zip(map(name_of, subgraph.inputs), inputs, strict=True)))
        return self._run_graph(subgraph, values, [name_of(value) for value in subgraph.outputs], interceptor)

    def _on_one_device(self, operation: _Operation, inputs: Sequence[Any]) -> Sequence[Any]:
        """Shape arithmetic stays on the host, and moves only when it meets data on the device."""
        if self._device.type == "cpu":
            return inputs
        movable = [
            moves and isinstance(tensor, torch.Tensor) for tensor, moves in zip(inputs, operation.movable, strict=True)
        ]
        if all(tensor.is_cpu for tensor, moves in zip(inputs, movable, strict=True) if moves):
            return inputs
        pairs = zip(inputs, movable, strict=True)
        return [tensor.to(self._device, non_blocking=True) if moves else tensor for tensor, moves in pairs]

    def _schedule(self, graph: ir.Graph, given: Collection[str], wanted: Sequence[str]) -> list[_Step]:
        key = id(graph), frozenset(given), tuple(wanted)
        if key not in self._schedules:
            self._schedules[key] = self._plan_steps(graph, key[1], wanted)
        return self._schedules[key]

    def _plan_steps(self, graph: ir.Graph, given: frozenset[str], wanted: Sequence[str]) -> list[_Step]:
        needed = set(wanted)
        steps = []
        for node in self._last_to_first(graph, given, wanted):
            # A fed value stands, even if its node runs for the sake of another output.
            kept = tuple(name if name in needed and name not in given else None for name in map(name_of, node.outputs))
            read = _names_read(node)
            steps.append(_Step(node, self._operation(node), kept, tuple(read - needed)))
            needed |= read
        return steps[::-1]

    def _last_to_first(self, graph: ir.Graph, given: frozenset[str], wanted: Sequence[str]) -> list[ir.Node]:
        """Return the nodes between `given` and `wanted`. No other is visited, so a small block is quick to find."""
        if id(graph) not in self._producers:
            places = {name_of(value): (place, node) for place, node in enumerate(graph) for value in node.outputs}
            self._producers[id(graph)] = places
        producers, found, pending = self._producers[id(graph)], dict[int, ir.Node](), list(wanted)
        while pending:
            name = pending.pop()
            if name and name in producers and name not in given and producers[name][0] not in found:
                place, node = producers[name]
                found[place] = node
                pending += _names_read(node)
        return [found[place] for place in sorted(found, reverse=True)]

    def _operation(self, node: ir.Node) -> _Operation:
        if node not in self._operations:
            opsets = self._model.opset_imports
            movable = tuple(role not in _NEVER_MOVED for role in ops.roles_of(node))
            outer_values = () if ops.is_native(node, opsets) else tuple(ops.outer_values(node))
            self._operations[node] = _Operation(ops.kernel_for(node, opsets), movable, subgraphs(node), outer_values)
        return self._operations[node]


def _names_read(node: ir.Node) -> set[str]:
    return {name_of(value) for value in (*node.inputs, *ops.outer_values(node)) if value is not None}


def _unproduced(graph: ir.Graph, name: str) -> ir.Value:
    """Find a wanted value that no node made: an initializer, or an input or outer value passed straight through."""
    for value in (*graph.outputs, *graph.inputs, *graph.initializers.values()):
        if value.name == name:
            return value
    raise KeyError(f"The graph has no value named '{name}'.")
