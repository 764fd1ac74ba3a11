"""What every rank does in a step, and the batch as it travels."""

from typing import Any

import numpy as np
import torch

from quantmill.data import Batch
from quantmill.data.nested import boxed, from_bytes, to_bytes
from quantmill.executor.replay import Replay
from quantmill.stages.training.optimizer import DelegateOptimizer
from quantmill.stages.training.parallel.group import Group


def summed_gradients(
    group: Group, optimizer: DelegateOptimizer, differentiate: Replay, targets: Any, progress: float, lr_factor: float
) -> tuple[torch.Tensor, dict[int, torch.Tensor]]:
    """Return the whole batch's loss and gradients. The state comes from rank 0, which may have rolled it back."""
    group.broadcast(optimizer.state())
    if group.rank:
        optimizer.settle()
    optimizer.advance(progress, lr_factor)
    loss, own = differentiate(targets)
    filled = [own[index] if index in own else torch.zeros_like(like) for index, like in enumerate(optimizer.tensors)]
    total, *gradients = group.totals([loss, *filled])
    return total, dict(enumerate(gradients))


def packed(batch: Batch, step: int) -> bytes:
    labels = list(batch.labels) if batch.labels is not None and batch.labels.dtype == object else batch.labels
    return to_bytes([batch.inputs, labels, batch.visible, np.array([batch.count, batch.padding, step])])


def unpacked(content: bytes) -> tuple[Batch, int]:
    inputs, labels, visible, numbers = from_bytes(content)
    count, padding, step = numbers.tolist()
    inputs = {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in inputs.items()}
    return Batch(inputs, boxed(labels) if isinstance(labels, list) else labels, count, padding, visible), step
