"""Float fallback: ops whose integer kernels lose more time than they save compute in float.

Their weights are still stored quantized. The choice comes from a cost model, so it is the same on any machine.
"""

from collections.abc import Collection, Hashable

import numpy as np
import onnx_ir as ir
import torch

from quantmill.backends import backend_of
from quantmill.data import Samples, first
from quantmill.graph import PreparedModel
from quantmill.graph.analysis.operands import weight_indices
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan
from quantmill.settings import Settings
from quantmill.settings.methods import REFINEMENTS
from quantmill.stages.dispatch.overrides import overridden
from quantmill.stages.refine.context import RefineContext
from quantmill.stages.refine.latency_model import LatencyModel

_MIN_SAVING_NS = 35_000  # For less, no layer should leave its precision.
_MIN_SAVING = 0.06  # Of the time. Less is within the model's error.
_MIN_SPEEDUP = 1.05  # An estimate under this may be a loss on a real processor.


@REFINEMENTS.register("sparing", "float_fallback", order=30, is_for_speed=True)
def float_fallback(plan: Plan, context: RefineContext) -> Plan | None:
    names = slower_in_integers(plan, context.settings, context.data.calibration, context.device)
    return context.recalibrate(plan, plan.model, in_float=names) if names else None


def slower_in_integers(plan: Plan, settings: Settings, samples: Samples, device: torch.device | str) -> set[str]:
    """Name the ops to compute in float."""
    backend = backend_of(settings.target)
    if not backend.target.integer_kernels or (settings.refine.method == "auto" and not backend.plans_for_cpu):
        return set()
    model = LatencyModel(plan, next(first(samples, 1).batches()).inputs, backend.processors(), device)
    # 16-bit activations are chosen for accuracy, and have no kernels to time.
    asked = {node for node, item in model.integer_ops.items() if item.inputs[0].policy.bits > 8}
    asked.update(overridden(list(plan.model.ir.graph.all_nodes()), settings.early_overrides))
    return set(map(name_of, model.in_float(_fastest(model, _with_followers(asked, model.integer_ops)))))


def without_late_pins(names: set[str], model: PreparedModel, settings: Settings) -> set[str]:
    """Take out of a float fallback the ops that a late override gives the run's own precision.

    Any other precision may be a search's, which counts on the op staying in float.
    """
    nodes = list(model.ir.graph.all_nodes())
    late = overridden(nodes, [override for override in settings.overrides if override.late])
    pinned = {node for node, precision in late.items() if precision == settings.precision}
    return names - set(map(name_of, _with_followers(pinned, {node for node in nodes if node.name in names})))


def _with_followers(nodes: set[ir.Node], candidates: Collection[ir.Node]) -> set[ir.Node]:
    """The ops between layers that the user put in integers stay there too."""
    found = {node for node in nodes if node in candidates}
    pending = list(found)
    while pending:
        node = pending.pop()
        for other in (*node.predecessors(), *node.successors()):
            if other in candidates and other not in found and not weight_indices(other):
                found.add(other)
                pending.append(other)
    return found


def _fastest(model: LatencyModel, kept: set[ir.Node]) -> set[Hashable]:
    """Of the choices that beat float on every processor, take that with the smallest loss against any one's best."""
    labelling, ops = model.labelling, model.integer_ops
    if len(kept) == len(ops):
        return set(ops)
    pinned: dict[Hashable, bool] = dict.fromkeys(kept, True)
    count = labelling.objectives
    ones = np.ones(count)
    unchanged = labelling.cheapest(ones, dict.fromkeys(ops, True))
    in_float = labelling.cheapest(ones, dict.fromkeys(ops, False) | pinned)
    before, slowest = labelling.total(unchanged), labelling.total(in_float)
    blends = [ones, *np.eye(count)] if count > 1 else [ones]
    choices = [unchanged, in_float, *(labelling.cheapest(blend / before.clip(1), pinned) for blend in blends)]
    times = np.array([labelling.total(choice) for choice in choices])
    if (before - times.min(0)).max() < _MIN_SAVING_NS:
        return unchanged
    losses = (times / times.min(0).clip(1)).max(1)
    losses[0] -= _MIN_SAVING
    is_safe = (times * _MIN_SPEEDUP <= slowest).all(1)
    return choices[int(np.where(is_safe, losses, np.inf).argmin())] if is_safe.any() else in_float
