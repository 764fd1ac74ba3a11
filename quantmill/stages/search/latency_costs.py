"""What each option costs in time, from the runtime's own profile of whole files."""

import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from quantmill.backends import backend_of
from quantmill.graph import save_onnx
from quantmill.graph.io.reader import read_model
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan
from quantmill.settings import Settings, Target
from quantmill.stages.export import MODEL_FILE, export
from quantmill.stages.search.costs import Work
from quantmill.stages.search.space import FLOAT, START, Space

_ROUNDS = 7


def can_profile(target: Target) -> bool:
    return target.integer_kernels and backend_of(target).can_profile()


def times(space: Space, work: Work, settings: Settings, feed: Mapping[str, Any]) -> np.ndarray:
    """In seconds. A layer is charged with the ops after it, up to the next layer."""
    profiler = _Profiler(space, work, settings, feed)
    options = dict.fromkeys(option for name, option in space.picks if name in space.layers)
    seconds = {option: profiler.by_layer(space.plans.get(option)) for option in options}
    own = [seconds[option][name] if name in space.layers else 0.0 for name, option in space.picks]
    rate = _conversion_rate(space, profiler, space.costs(own), work)
    return space.costs(own, converting=(rate * count for count in work.elements))


def _conversion_rate(space: Space, profiler: "_Profiler", own: np.ndarray, work: Work) -> float:
    """Keep every other layer in float. What that takes beyond the layers' own times goes to conversions."""
    in_float = {name: FLOAT for name in list(space.layers)[1::2] if FLOAT in space.columns[name]}
    if not space.junctions or not in_float:
        return 0.0
    plan = space.replanner.with_overrides(space.overrides(in_float))
    dropped = [name for name in space.columns if name not in plan.operations and space.operation(name, START)]
    vector = space.vector({name: FLOAT for name in dropped if FLOAT in space.columns[name]})
    converted = space.costs([0.0] * len(space.picks), converting=work.elements) @ vector
    return max(sum(profiler.by_layer(plan).values()) - own @ vector, 0) / max(converted, 1)


class _Profiler:
    def __init__(self, space: Space, work: Work, settings: Settings, feed: Mapping[str, Any]) -> None:
        self._space, self._work, self._settings, self._feed = space, work, settings, feed

    def by_layer(self, plan: Plan | None) -> dict[str, float]:
        """None is the float model. Kernels that no name ties to a layer are shared out by multiply-adds."""
        with tempfile.TemporaryDirectory(prefix="quantmill-", ignore_cleanup_errors=True) as folder:
            file, threads = Path(folder, MODEL_FILE), self._settings.verify.threads
            if plan is None:
                save_onnx(self._space.plans[START].model.ir, file)
            else:
                export(plan, self._settings.target, file.parent)
            owners, seconds = self._owners(read_model(file)), defaultdict[str | None, float](float)
            for kernel in backend_of(self._settings.target).profile(file, self._feed, threads, _ROUNDS):
                seconds[_longest_match(kernel.name.removeprefix("fused "), owners)] += kernel.seconds
        shares = {name: self._work.products.get(name, 0) + 1 for name in self._space.layers}
        unnamed = seconds[None] / max(sum(shares.values()), 1)
        return {name: seconds[name] + unnamed * share for name, share in shares.items()}

    def _owners(self, exported: ir.Model) -> dict[str, str]:
        """Return the layer behind each name of a node or a tensor. Runtimes name their kernels after either."""
        by_result = {name_of(node.outputs[0]): name for name, node in self._space.layers.items()}
        nodes, owner = list(exported.graph.all_nodes()), dict[ir.Node, str]()
        places = {node: place for place, node in enumerate(nodes)}
        for node in nodes:
            known = [item for item in node.predecessors() if item in owner]
            if node.name in self._space.layers or node.outputs[0].name in by_result:
                owner[node] = by_result.get(name_of(node.outputs[0])) or name_of(node)
            elif known and node.op_type not in ("DynamicQuantizeLinear", "MatMulInteger"):
                owner[node] = owner[max(known, key=places.__getitem__)]
        for node in reversed(nodes):  # What only prepares a layer's operands.
            consumer = next((item for item in node.successors() if item in owner), None)
            if node not in owner and consumer is not None:
                owner[node] = owner[consumer]
        names = {node: [node.name, *(value.name for value in node.outputs)] for node in owner}
        return {name: layer for node, layer in owner.items() for name in names[node] if name}


def _longest_match(kernel: str, owners: Mapping[str, str]) -> str | None:
    return next((owners[kernel[:end]] for end in range(len(kernel), 0, -1) if kernel[:end] in owners), None)
