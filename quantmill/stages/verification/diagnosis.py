"""Where the error of a poor result comes from, by simulation."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from quantmill.data import Samples
from quantmill.executor import TorchExecutor
from quantmill.executor.runner import Compute
from quantmill.graph.walking import name_of
from quantmill.quantization import Plan
from quantmill.stages.fidelity import Closeness, Judge, first

_SAMPLES = 8
_NAMED = 3


@torch.no_grad()
def diagnose(plan: Plan, samples: Samples, device: torch.device | str) -> str:
    judge = Judge(TorchExecutor(plan, device), samples, _SAMPLES)
    weights, activations = (judge.sqnr_db(TorchExecutor(_only(plan, side), device)) for side in (True, False))
    noisiest = ", ".join(f"{name} ({sqnr:.0f} dB)" for sqnr, name in _local_sqnrs(plan, samples, device)[:_NAMED])
    return (
        f"Simulated, rounding only the weights gives {weights:.1f} dB and only the activations {activations:.1f} dB; "
        f"the ops that lose most on their own are {noisiest}."
    )


def _only(plan: Plan, parameters: bool) -> Plan:
    plan = plan.copy()
    if not parameters:
        plan.tuned.clear()  # They were moved to suit their rounding, and are an error without it.
    for _, value, config in plan.ports():
        if value.is_initializer() != parameters or config.derived_from:
            config.keep_float("left out of this trial")
    return plan


def _local_sqnrs(plan: Plan, samples: Samples, device: torch.device | str) -> list[tuple[float, str]]:
    """Feed each quantized op the float model's values, so that it answers for its own error alone."""
    executor = TorchExecutor(plan, device)
    local: dict[str, Closeness] = defaultdict(Closeness)

    def compare(node: ir.Node, inputs: Sequence[Any], compute: Compute) -> Sequence[Any]:
        outputs = compute(inputs)
        if name_of(node) in plan.operations and outputs[0] is not None:
            local[name_of(node)].add(outputs[0], executor.compute_quantized(node, inputs, compute)[0])
        return outputs

    for batch in first(samples, _SAMPLES).batches():
        executor.run_through(compare, batch.inputs)
    return sorted((closeness.sqnr_db, name) for name, closeness in local.items())
