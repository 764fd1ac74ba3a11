"""The loss: how far the quantized graph is from the float one, at its outputs and along its depth."""

from collections.abc import Sequence

import torch

from quantmill.data import Batch
from quantmill.executor import TorchExecutor
from quantmill.graph.flow import Flow
from quantmill.graph.judged import fitted_names
from quantmill.graph.operands import activation_indices, weight_indices
from quantmill.graph.walking import name_of
from quantmill.quantization import Plan
from quantmill.stages.fidelity import as_numbers, counts

_MOST_FEATURES = 8
_TINY = 1e-20


class Distillation:
    def __init__(self, executor: TorchExecutor) -> None:
        self._executor = executor
        self._outputs = fitted_names(executor.plan.model.ir)
        self._features = _features(executor.plan, self._outputs)

    def loss(self, batch: Batch) -> torch.Tensor:
        """Outputs alone give too few numbers to learn from with a few hundred samples, so features count as much."""
        names = self._outputs + self._features
        with torch.no_grad():
            teacher = self._executor.run(batch.inputs, names, quantized=False)
        student = self._executor.run(batch.inputs, names)

        def mean_error(group: Sequence[str]) -> torch.Tensor:
            pairs = [[batch.unhidden(as_numbers(side[name])) for side in (teacher, student)] for name in group]
            return torch.stack([_relative_error(*pair) for pair in pairs]).mean()

        return mean_error(self._outputs) + (mean_error(self._features) if self._features else 0)


def _relative_error(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    if expected.shape != actual.shape:  # An output of variable length, with nothing before it to judge.
        return torch.ones((), device=actual.device)
    kept = counts(expected)
    expected, actual = torch.where(kept, expected, 0).float(), torch.where(kept, actual, 0).float()
    return (actual - expected).square().sum() / (expected.square().sum() + _TINY)


def _features(plan: Plan, outputs: list[str]) -> list[str]:
    """Return inputs of layers, evenly spread over the part of the main graph that the outputs depend on."""
    model = plan.model.ir
    flow = Flow(model)
    layers = [node for node in model.graph if name_of(node) in plan.operations and weight_indices(node)]
    after_a_layer = flow.downstream(value for node in layers for value in node.outputs)
    matters = flow.upstream(value for node in model.graph for value in node.outputs if value.name in outputs)
    inputs = [node.inputs[index] for node in layers for index in activation_indices(node)[:1]]
    useful = [value for value in dict.fromkeys(inputs) if value in after_a_layer and value in matters]
    names = [name_of(value) for value in useful if value is not None and value.name not in outputs]
    return names[:: -max(1, -(-len(names) // _MOST_FEATURES))]
