"""The plans that a search may choose from, as vectors of zeros and ones over which every cost is a sum."""

import glob
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from quantmill.graph.analysis.operands import stored_weight, weight_indices
from quantmill.graph.nodes import name_of
from quantmill.numerics import Policy
from quantmill.quantization import OperationQuantizationConfig, Port, State
from quantmill.settings import Override, Precision, Settings
from quantmill.stages.attribution import fusions
from quantmill.stages.calibration.statistics import quantized_activations
from quantmill.stages.dispatch.overrides import overridden
from quantmill.stages.search.replanner import Replanner

START, FLOAT = "", "float"  # Beside the names of precisions. START leaves an op as the run's settings have it.
Choice = Mapping[str, str]  # The option of each op that leaves START.


@dataclass
class Junction:
    """Ops that pass integers of one scale to each other. The tensor stays quantized while any of them needs it."""

    option: str  # The first whose plan has it.
    tensor: str
    ports: list[str]
    picks: dict[str, list[int]] = field(default_factory=dict)  # For each op, the columns in which it takes part.


class Space:
    """The columns: each op's options; for each junction, whether it is quantized; then whether its ops disagree."""

    def __init__(self, replanner: Replanner, settings: Settings, precisions: Iterable[str]) -> None:
        self.replanner, start = replanner, replanner.with_overrides()
        self.plans = {START: start} | {precision: replanner.uniform(precision) for precision in precisions}
        nodes = list(start.model.ir.graph.all_nodes())
        self._hosts = {name_of(a): name_of(b) for plan in self.plans.values() for a, b in fusions(plan).items()}
        pinned = overridden(nodes, settings.overrides)
        ops = [node for node in nodes if self._decides(name_of(node)) and not stored_weight(node.outputs[0])]
        self.layers = {name_of(node): node for node in ops if weight_indices(node)}
        self.picks: list[tuple[str, str]] = []
        self.columns: dict[str, dict[str, int]] = {}
        self._stand_ins: dict[tuple[str, str], int] = {}  # Also for options that are the same as an earlier one.
        options = [*self.plans] if settings.target.whole_graph else [*self.plans, FLOAT]
        for node in ops:
            self._add_options(name_of(node), [START] if node in pinned else options)
        self.junctions = self._find_junctions()
        self.width = len(self.picks) + 2 * len(self.junctions)

    def operation(self, name: str, option: str) -> OperationQuantizationConfig | None:
        return None if option == FLOAT else self.plans[option].operations.get(name)

    def costs(
        self, own: Iterable[float], rounding: Iterable[float] = (), converting: Iterable[float] = ()
    ) -> np.ndarray:
        """Return a vector of costs: one for each pick, and two for each junction."""
        none = [0.0] * len(self.junctions)
        return np.array([*own, *(list(rounding) or none), *(list(converting) or none)], np.float64)

    def vector(self, choice: Choice) -> np.ndarray:
        taken = {options[choice.get(name, START)] for name, options in self.columns.items()}
        parts = [[not taken.isdisjoint(columns) for columns in item.picks.values()] for item in self.junctions]
        picked = (column in taken for column in range(len(self.picks)))
        return self.costs(picked, map(any, parts), (any(part) and not all(part) for part in parts))

    def overrides(self, choice: Choice) -> list[Override]:
        """Ops without weights mostly follow their layers, and then need no entry."""
        entries = {name: Override(glob.escape(name), precision=option, late=True) for name, option in choice.items()}
        if choice.keys() <= self.layers.keys():
            return list(entries.values())
        implied = self.replanner.uncalibrated([entry for name, entry in entries.items() if name in self.layers])
        return [
            entry
            for name, entry in entries.items()
            if name in self.layers
            or _formats(implied.operations.get(name)) != _formats(self.operation(name, choice[name]))
        ]

    def _decides(self, name: str) -> bool:
        return name not in self._hosts and any(name in plan.operations for plan in self.plans.values())

    def _add_options(self, name: str, options: Collection[str]) -> None:
        seen: dict[object, int] = {}
        for option in options:
            operation = self.operation(name, option)
            if option in (START, FLOAT) or (operation is not None and _is_at(operation, Precision.parse(option))):
                column = self._stand_ins[name, option] = seen.setdefault(_formats(operation), len(self.picks))
                if column == len(self.picks):
                    self.columns.setdefault(name, {})[option] = column
                    self.picks.append((name, option))

    def _find_junctions(self) -> list[Junction]:
        found: dict[tuple[str, int], Junction] = {}
        for option, plan in self.plans.items():
            for root, ports in plan.groups().items():
                if not is_junction(ports):
                    continue
                new = Junction(option, quantized_activations(ports)[0], [port.config.id for port in ports])
                junction = found.setdefault((new.tensor, root.policy.bits), new)
                for name in dict.fromkeys(self._hosts.get(name_of(node), name_of(node)) for node, _, _ in ports):
                    columns, column = junction.picks.setdefault(name, []), self._stand_ins.get((name, option))
                    if column is not None and column not in columns:
                        columns.append(column)
        return list(found.values())


def is_junction(group: list[Port]) -> bool:
    """Whether an op writes these integers. Otherwise each consumer quantizes a float tensor, and is free not to."""
    return any(config.rounds and value.producer() is node for node, value, config in group)


def _formats(operation: OperationQuantizationConfig | None) -> tuple[object, ...]:
    """What tells one way of running an op from another."""
    if operation is None:
        return ()
    policies = [config.policy for config in operation if config.state is not State.FP32 and not config.derived_from]
    return tuple((policy.bits, policy.format, policy.block_size) for policy in policies)


def weight_policy(operation: OperationQuantizationConfig | None) -> Policy | None:
    if operation is None or not (indices := weight_indices(operation.node)):
        return None
    config = operation.inputs[indices[0]]
    return None if config.state is State.FP32 else config.policy


def _is_at(operation: OperationQuantizationConfig, precision: Precision) -> bool:
    """False where the target holds an op to more bits, as it may the first layer or an embedding."""
    weights, reads = weight_policy(operation), operation.inputs[0].policy.bits
    fits = weights is None or weights.bits == precision.weight_bits
    return fits and (not operation.reads_integers or reads == precision.activation_bits)
