"""Runs a graph, or a block of it, node by node."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.graph.walking import bodies, name_of, names_read

Values = MutableMapping[str, Any]
Compute = Callable[[Sequence[Any]], Sequence[Any]]
# Stands between the runner and each node: it gets the inputs, and returns the outputs.
Around = Callable[[ir.Node, list[Any], Compute], Sequence[Any]]


def compute_plainly(node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
    return compute(inputs)


@dataclass(frozen=True)
class _Step:
    node: ir.Node
    kernel: ops.Kernel
    roles: tuple[ops.Role, ...]
    bodies: dict[str, ir.Graph]
    last_uses: tuple[str, ...]


class GraphRunner:
    """Keeps no state of a run, so runs may nest or overlap."""

    def __init__(self, model: ir.Model, device: torch.device, parameter: Callable[[ir.Value], Any]) -> None:
        self._model = model
        self._device = device
        self._parameter = parameter
        self._schedules: dict[tuple[int, frozenset[str], tuple[str, ...]], list[_Step]] = {}

    def run(self, feed: Mapping[str, Any], wanted: Sequence[str], around: Around = compute_plainly) -> list[Any]:
        """Return the values named in `wanted`, running only the nodes between them and `feed`."""
        return self._run_graph(self._model.graph, ChainMap(dict(feed)), wanted, around)

    def _run_graph(self, graph: ir.Graph, values: ChainMap, wanted: Sequence[str], around: Around) -> list[Any]:
        local = values.maps[0]
        for step in self._schedule(graph, local.keys(), wanted):
            inputs = [None if value is None else self._read(value, values) for value in step.node.inputs]
            outputs = around(step.node, inputs, partial(self._compute, step, values, around))
            local.update(zip((value.name for value in step.node.outputs), outputs, strict=False))
            del inputs, outputs
            for name in step.last_uses:
                local.pop(name, None)
        declared = {value.name: value for value in graph.outputs}
        return [self._read(declared[name], values) if name in declared else values[name] for name in wanted]

    def _read(self, value: ir.Value, values: Values) -> Any:
        name = name_of(value)
        if name in values:
            return values[name]
        if value.is_initializer():
            return self._parameter(value)
        if not name:
            return None
        raise KeyError(f"The block needs '{name}', which was not fed.")

    def _compute(self, step: _Step, values: ChainMap, around: Around, inputs: Sequence[Any]) -> Sequence[Any]:
        callables = {name: partial(self._run_body, body, values, around) for name, body in step.bodies.items()}
        return step.kernel(self._on_one_device(step, inputs), callables)

    def _run_body(self, body: ir.Graph, outer: ChainMap, around: Around, *inputs: Any) -> list[Any]:
        values = outer.new_child(dict(zip(map(name_of, body.inputs), inputs, strict=True)))
        return self._run_graph(body, values, [name_of(value) for value in body.outputs], around)

    def _on_one_device(self, step: _Step, inputs: Sequence[Any]) -> Sequence[Any]:
        """Shape arithmetic stays on the host, and moves only when it meets data on the device."""
        if self._device.type == "cpu":
            return inputs
        movable = [
            isinstance(tensor, torch.Tensor) and role is not ops.Role.SHAPE
            for tensor, role in zip(inputs, step.roles, strict=True)
        ]
        if all(tensor.is_cpu for tensor, moves in zip(inputs, movable, strict=True) if moves):
            return inputs
        return [tensor.to(self._device) if moves else tensor for tensor, moves in zip(inputs, movable, strict=True)]

    def _schedule(self, graph: ir.Graph, given: Collection[str], wanted: Sequence[str]) -> list[_Step]:
        key = id(graph), frozenset(given), tuple(wanted)
        if key not in self._schedules:
            self._schedules[key] = self._plan_steps(graph, key[1], wanted)
        return self._schedules[key]

    def _plan_steps(self, graph: ir.Graph, given: frozenset[str], wanted: Sequence[str]) -> list[_Step]:
        needed = set(wanted)
        steps = []
        for node in reversed(graph):
            if not any(value.name in needed and value.name not in given for value in node.outputs):
                continue
            read = names_read(node)
            last_uses = tuple((read | {name_of(value) for value in node.outputs}) - needed)
            needed |= read
            kernel = ops.kernel_for(node, self._model.opset_imports)
            steps.append(_Step(node, kernel, ops.roles_of(node), bodies(node), last_uses))
        return steps[::-1]
