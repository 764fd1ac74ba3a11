"""Text that the model cannot have been trained on. Text that it knows understates the quantization error."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from quantmill.data import Batch, Samples


class _Spliced(Samples):
    def batches(self) -> Iterator[Batch]:
        return map(_with_the_neighbours_start, super().batches())


def spliced(samples: Samples) -> Samples | None:
    """Return samples that each start as another does, or None if they are not tokens."""
    if not next(samples.batches()).is_tokens:
        return None
    return _Spliced(**{field.name: getattr(samples, field.name) for field in dataclasses.fields(samples)})


def _with_the_neighbours_start(batch: Batch) -> Batch:
    """Each position keeps a value that is valid there, and each text its length and its last token."""
    if not batch.is_tokens:
        return batch
    own = np.ones(next(iter(batch.inputs.values())).shape, bool) if batch.visible is None else batch.visible
    other = np.roll(own, 1, 0)
    is_early = own.cumsum(1) <= own.sum(1, keepdims=True) // 2
    taken = own & other & is_early & (other.cumsum(1) < other.sum(1, keepdims=True))
    inputs = {name: np.where(taken, np.roll(array, 1, 0), array) for name, array in batch.inputs.items()}
    return dataclasses.replace(batch, inputs=inputs, labels=None)
