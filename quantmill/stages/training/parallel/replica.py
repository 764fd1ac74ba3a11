"""What every rank does in a step, and the batch as it travels."""

from collections.abc import Callable

import numpy as np
import torch

from quantmill.data import Batch
from quantmill.data.nested import boxed, from_bytes, to_bytes
from quantmill.numerics import recomputing_in_backward
from quantmill.stages.training.optimizer import DelegateOptimizer
from quantmill.stages.training.parallel.group import Group


def summed_gradients(
    group: Group, optimizer: DelegateOptimizer, progress: float, shards_loss: Callable[[], torch.Tensor]
) -> tuple[torch.Tensor, dict[int, torch.Tensor]]:
    """Return the whole batch's loss and gradients. The state comes from rank 0, which may have rolled it back."""
    group.broadcast(optimizer.state())
    for delegate in optimizer.delegates:
        if group.rank:
            delegate.settle()
        delegate.advance(progress)
    with recomputing_in_backward():
        loss = shards_loss()
    own = optimizer.gradients(loss)
    filled = [own[index] if index in own else torch.zeros_like(like) for index, like in enumerate(optimizer.tensors)]
    total, *gradients = group.totals([loss.detach(), *filled])
    return total, dict(enumerate(gradients))


def packed(batch: Batch, step: int) -> bytes:
    labels = list(batch.labels) if batch.labels is not None and batch.labels.dtype == object else batch.labels
    return to_bytes([batch.inputs, labels, batch.visible, np.array([batch.count, batch.padding, step])])


def unpacked(content: bytes) -> tuple[Batch, int]:
    inputs, labels, visible, numbers = from_bytes(content)
    count, padding, step = numbers.tolist()
    inputs = {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in inputs.items()}
    return Batch(inputs, boxed(labels) if isinstance(labels, list) else labels, count, padding, visible), step
