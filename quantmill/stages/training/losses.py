"""The distillation loss and the task loss. Nothing here makes the host wait for the device."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from quantmill.data import Batch, Samples
from quantmill.data.source import IGNORED_TOKEN
from quantmill.metrics.accuracy import class_numbers
from quantmill.numerics.compiled_kernel import memory_order
from quantmill.stages.sqnr import as_numbers, is_unmasked

_TINY = 1e-20


@dataclass(frozen=True)
class Shard:
    """One process's part of a batch."""

    index: int = 0
    count: int = 1
    total: Callable[[Tensor], Tensor] = lambda tensor: tensor  # Sums over all shards, without a gradient.


WHOLE_BATCH = Shard()


class Reference(NamedTuple):
    """The teacher's side of the squared error."""

    values: dict[str, Tensor]  # With 0 where they do not count.
    counted: dict[str, Tensor]  # Where they do, for those that have other elements too.
    signals: Tensor  # Each one's sum of squares.

    @classmethod
    def of(
        cls, teacher: Mapping[str, Any], names: Sequence[str], visible: Tensor | None, masked: Collection[str]
    ) -> "Reference":
        """`masked` names the tensors that may hold values like -3.4e38."""
        values, counted = {}, {}
        for name in names:
            value = _as_floats(teacher[name])
            masks = [is_unmasked(value) if name in masked else None, _positions(visible, value)]
            if given := [mask for mask in masks if mask is not None]:
                counted[name] = reduce(torch.logical_and, given)
            values[name] = torch.where(counted[name], value, 0) if given else value
        return cls(values, counted, torch.stack([value.square().sum().float() for value in values.values()]))

    def weights(self, shard: Shard = WHOLE_BATCH) -> Tensor:
        """Return the factors that make the squared errors relative."""
        return 1 / (shard.total(self.signals) + _TINY)

    def squared_errors(self, student: Mapping[str, Any]) -> Tensor:
        errors = []
        for index, (name, expected) in enumerate(self.values.items()):
            actual = _as_floats(student[name])
            if actual.shape != expected.shape:  # An output of variable length, with nothing before it to compare.
                errors.append(self.signals[index])
                continue
            actual = torch.where(self.counted[name], actual, 0) if name in self.counted else actual
            # The gradient comes back contiguous, so in this order it keeps the tensor's layout.
            order, dtype = memory_order(actual), torch.promote_types(actual.dtype, expected.dtype)
            actual, expected = (side.to(dtype).permute(order) for side in (actual, expected))
            errors.append(functional.mse_loss(actual, expected, reduction="sum"))
        return torch.stack(errors).float()


def _as_floats(output: Any) -> Tensor:
    tensor = as_numbers(output)
    return tensor if tensor.dtype in (torch.float32, torch.bfloat16) else tensor.float()


def _positions(visible: Tensor | None, tensor: Tensor) -> Tensor | None:
    layouts = () if visible is None else (visible, visible.mT if visible.ndim > 1 else visible, visible.flatten())
    return next((layout[..., None] for layout in layouts if layout.shape == tensor.shape[:-1]), None)


def class_labels(samples: Samples, batch: Batch) -> np.ndarray | None:
    """Return a class for each sample, or for a language model each position's next token, if the labels are such."""
    if batch.labels is None or batch.padding or samples.source.paired:
        return None
    if not samples.source.next_token:
        return class_numbers(batch.labels)
    following = np.pad(batch.labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED_TOKEN)
    return following.astype(np.int64)


def cross_entropies(outputs: Mapping[str, Any], names: Iterable[str], labels: Tensor | None) -> dict[str, Tensor]:
    """Return each label's loss, under the name of the first output that scores classes."""
    for name in names:
        logits = as_numbers(outputs[name])
        if labels is not None and logits.shape[:-1] == labels.shape and logits.shape[-1] > 1:
            known = torch.where(labels < logits.shape[-1], labels, IGNORED_TOKEN).flatten()
            return {name: functional.cross_entropy(logits.flatten(0, -2).float(), known, reduction="none")}
    return {}


def excess_cross_entropy(before: Mapping[str, Tensor], student: Mapping[str, Any], labels: Tensor | None) -> Any:
    """Only samples that got worse count, so a few hundred labels cannot be overfitted."""
    return sum((after - before[name]).relu().sum() for name, after in cross_entropies(student, before, labels).items())
