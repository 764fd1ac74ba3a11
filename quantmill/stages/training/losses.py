"""The distillation loss and the task loss. Nothing here makes the host wait for the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from quantmill.data import Batch, Samples
from quantmill.data.source import IGNORED_TOKEN
from quantmill.metrics.accuracy import class_numbers
from quantmill.stages.sqnr import as_numbers, is_unmasked

_TINY = 1e-20


@dataclass(frozen=True)
class Shard:
    """One process's part of a batch."""

    index: int = 0
    count: int = 1
    total: Callable[[Tensor], Tensor] = lambda tensor: tensor  # Sums over all shards, without a gradient.


WHOLE_BATCH = Shard()


def mean_error(
    teacher: Mapping[str, Any],
    student: Mapping[str, Any],
    names: Sequence[str],
    visible: Tensor | None,
    masks: bool,
    shard: Shard = WHOLE_BATCH,
) -> Tensor:
    """Return the mean relative squared error. `masks` says that the tensors may hold values like -3.4e38."""
    pairs = [_energies(as_numbers(teacher[name]), as_numbers(student[name]), visible, masks) for name in names]
    noise, signal = map(torch.stack, zip(*pairs, strict=True))
    return (noise / (shard.total(signal) + _TINY)).mean()


def _energies(expected: Tensor, actual: Tensor, visible: Tensor | None, masks: bool) -> tuple[Tensor, Tensor]:
    if expected.shape != actual.shape:  # An output of variable length, with nothing before it to compare.
        return (one := torch.ones((), device=actual.device)), one
    for kept in (is_unmasked(expected) if masks else None, _positions(visible, expected)):
        if kept is not None:
            expected, actual = torch.where(kept, expected, 0), torch.where(kept, actual, 0)
    if not actual.is_floating_point():
        expected, actual = expected.float(), actual.float()
    return _Energy.apply(actual - expected), _Energy.apply(expected)


def _positions(visible: Tensor | None, tensor: Tensor) -> Tensor | None:
    layouts = () if visible is None else (visible, visible.mT if visible.ndim > 1 else visible, visible.flatten())
    return next((layout[..., None] for layout in layouts if layout.shape == tensor.shape[:-1]), None)


class _Energy(torch.autograd.Function):
    """The sum of squares, with one pass back."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        context.save_for_backward(tensor)
        return tensor.square().sum().float()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return context.saved_tensors[0] * (2 * gradients[0])


def class_labels(samples: Samples, batch: Batch) -> np.ndarray | None:
    """Return a class for each sample, or for a language model each position's next token, if the labels are such."""
    if batch.labels is None or batch.padding or samples.source.paired:
        return None
    if not samples.source.next_token:
        return class_numbers(batch.labels)
    following = np.pad(batch.labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED_TOKEN)
    return following.astype(np.int64)


def task_loss(
    teacher: Mapping[str, Any],
    student: Mapping[str, Any],
    names: Sequence[str],
    labels: Tensor | None,
    shard: Shard = WHOLE_BATCH,
) -> Tensor:
    """Return by what share the cross-entropy exceeds the float model's, on the first output that scores classes.

    Only samples that got worse count, so a few hundred labels cannot be overfitted.
    """
    for name in names:
        expected, actual = as_numbers(teacher[name]), as_numbers(student[name])
        is_alike = actual.shape == expected.shape
        if labels is not None and is_alike and actual.shape[:-1] == labels.shape and actual.shape[-1] > 1:
            known = torch.where(labels < actual.shape[-1], labels, IGNORED_TOKEN).flatten()
            before, after = (
                functional.cross_entropy(logits.flatten(0, -2).float(), known, reduction="none")
                for logits in (expected, actual)
            )
            return (after - before).relu().sum() / shard.total(before.sum() + len(before))
    return 0 * shard.total(torch.zeros((), device=actual.device))
