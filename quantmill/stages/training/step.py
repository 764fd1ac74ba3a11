"""A training step as one lowered graph: the loss, its gradients and the optimizer's update."""

from collections.abc import Callable
from typing import Any

import torch

from quantmill.executor.replay import Replay
from quantmill.graph.analysis.equivalence import is_random
from quantmill.numerics import recomputing_in_backward
from quantmill.quantization import Plan
from quantmill.stages.training.optimizer import DelegateOptimizer

Loss = Callable[[Any], torch.Tensor]


def lowering_obstacle(plan: Plan, has_user_code: bool = False) -> str | None:
    """Return why the interpreter must run the steps, if that is known before a step shows it."""
    if has_user_code:
        return "a user's delegate or loss may keep state in Python"
    if plan.model.is_large:
        return "a graph would hold all the weights of a large model"
    return "a random op may run outside torch" if has_random_ops(plan) else None


def has_random_ops(plan: Plan) -> bool:
    return any(map(is_random, plan.model.ir.graph.all_nodes()))


def whole_step(loss_of: Loss, optimizer: DelegateOptimizer, obstacle: str | None) -> Replay:
    """Return a function from the targets to the loss, which also updates the parameters."""

    def step(targets: Any) -> torch.Tensor:
        loss, gradients = _differentiated(loss_of, optimizer, targets)
        optimizer.apply(gradients)
        return loss

    return Replay(step, optimizer.varying(), obstacle)


def gradient_step(loss_of: Loss, optimizer: DelegateOptimizer, obstacle: str | None) -> Replay:
    """Return a function from the targets to the loss and its gradients, for processes that must sum those first."""
    return Replay(lambda targets: _differentiated(loss_of, optimizer, targets), optimizer.varying(), obstacle)


def _differentiated(
    loss_of: Loss, optimizer: DelegateOptimizer, targets: Any
) -> tuple[torch.Tensor, dict[int, torch.Tensor]]:
    with recomputing_in_backward():
        loss = loss_of(targets)
    return loss.detach(), optimizer.gradients(loss)
