"""The batch of each step, which depends on the seed and the step alone, so that a resumed run gets the same."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch

from quantmill import ops
from quantmill.data import Batch, Samples
from quantmill.data.nested import mapped
from quantmill.data.source import Sample, Source

Item = TypeVar("Item")


@dataclass(frozen=True)
class Feed:
    """A batch as tensors."""

    inputs: dict[str, Any]
    visible: torch.Tensor | None = None  # By sample and position, where an attention mask masks some.
    labels: Any = None  # A tensor, or maps and lists of them.
    rows: Batch = field(default_factory=lambda: Batch({}, None, 0))  # Says only which rows are real samples.
    others: tuple[bytes, ...] = ()  # The rest of the batch, packed for the other processes.
    number: int | None = None  # Which batch it is, if the same ones come up in every pass.

    @classmethod
    def of(cls, batch: Batch, labels: Any = None) -> "Feed":
        is_masked = batch.visible is not None and batch.visible.any() and not batch.visible.all()
        inputs = {name: ops.to_torch(array) for name, array in batch.inputs.items()}
        rows = Batch({}, None, batch.count, batch.padding)
        return cls(inputs, ops.to_torch(batch.visible) if is_masked else None, labels, rows)

    def pinned_for(self, device: torch.device) -> "Feed":
        return self._changed(torch.Tensor.pin_memory) if device.type == "cuda" else self

    def on(self, device: torch.device) -> "Feed":
        return self._changed(lambda tensor: tensor.to(device, non_blocking=True))

    def _changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Feed":
        def changed(value: Any) -> Any:
            return change(value) if isinstance(value, torch.Tensor) else value

        inputs = {name: changed(value) for name, value in self.inputs.items()}
        return replace(self, inputs=inputs, visible=changed(self.visible), labels=mapped(changed, self.labels))


def drawn(count: int, size: int, seed: int, step: int) -> np.ndarray:
    """Return a step's `size` positions. Each pass is shuffled anew, and leaves out what would make a short batch."""
    epoch, place = divmod(step, count // size)
    return _order(count, seed, epoch)[place * size : (place + 1) * size]


@lru_cache(maxsize=3)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)


def batch_at(samples: Samples, seed: int, step: int) -> Batch:
    return next(samples.take(drawn(len(samples), min(samples.batch_size, len(samples)), seed, step)).batches())


def drawn_from_fixed(count: int, size: int, seed: int, step: int) -> tuple[int, np.ndarray]:
    """Return the number and the positions of one of a fixed set of batches. Each pass takes them in a new order."""
    number = int(drawn(math.ceil(count / size), 1, seed, step)[0])
    return number, _order(count, seed, 0).take(range(number * size, (number + 1) * size), mode="wrap")


def prefetched(read: Callable[[int], Item], steps: range, device: torch.device) -> Iterator[Item]:
    """Read one step ahead while an accelerator computes. On the CPU that would only take a core from the step."""
    if device.type == "cpu" or not steps:
        yield from map(read, steps)
        return
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(read, steps[0])
        for step in steps[1:]:
            ready, coming = coming.result(), pool.submit(read, step)
            yield ready
        yield coming.result()


def cached(samples: Samples, max_bytes: int) -> Samples:
    """Return the same samples, of which as many as fit are decoded only once."""
    return replace(samples, source=_Cached(samples.source, max_bytes), ragged_labels=True)


class _Cached(Source):
    def __init__(self, source: Source, max_bytes: int) -> None:
        super().__init__()
        self.padding, self.stackable = source.padding, source.stackable
        self.has_labels, self.paired, self.next_token = source.has_labels, source.paired, source.next_token
        self.has_ragged_labels = source.has_ragged_labels
        self._source, self._room = source, max_bytes
        self._kept: dict[int, Sample] = {}

    def __len__(self) -> int:
        return len(self._source)

    def stored(self, index: int) -> Sample:
        if index in self._kept:
            return self._kept[index]
        sample = self._source.read(index)
        self._room -= sum(array.nbytes for array in (*sample.inputs.values(), sample.label) if array is not None)
        if self._room >= 0:
            self._kept[index] = sample
        return sample
