"""The work of one sample, which bounds how many samples the simulation and the analysis take."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from quantmill.executor import TorchExecutor
from quantmill.executor.runner import Compute
from quantmill.graph import PreparedModel
from quantmill.stages.rng import repeatable
from quantmill.stages.verify.multiply_adds import multiply_adds

Work = Counter[ir.Node]  # Multiply-adds. Every node that ran has an entry.

_BUDGET = 16 * 10**9  # Multiply-adds of one pass: about eight photos through ResNet-18.
_MIN_SAMPLES = 2


def work_by_node(model: PreparedModel, feed: Mapping[str, Any]) -> Work:
    work = Work()

    def count(node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
        outputs = compute(inputs)
        work[node] += multiply_adds(node, inputs, outputs)
        return outputs

    with torch.no_grad(), repeatable("cpu"):
        TorchExecutor(model).run_through(count, feed)
    return work


def affordable_samples(work: Work) -> int:
    """A costly sample has many values in each tensor, so a few of them tell as much as many small ones."""
    return max(_BUDGET // max(work.total(), 1), _MIN_SAMPLES)
