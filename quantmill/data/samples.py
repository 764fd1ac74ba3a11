"""A lazy, ordered selection of a source's samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantmill.data.batch import Batch, can_share, collate
from quantmill.data.input_shapes import fixed_batch
from quantmill.data.source import Sample, Source, hash_arrays
from quantmill.errors import require_positive
from quantmill.graph.interface import Interface
from quantmill.storage import json_digest

_MAX_TOKENIZED = 1024


@dataclass(frozen=True, eq=False)
class Samples:
    source: Source
    interface: Interface
    indices: np.ndarray
    wanted_batch_size: int
    score_digest: str = ""  # Of the code of the user's own score, where these samples are scored with it.
    mask: tuple[str, int] | None = None  # The attention mask's name, and its value at unmasked positions.
    runs_in_batches: bool = True  # False where the model declares a dynamic batch axis, but takes only one sample.

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def has_labels(self) -> bool:
        return self.source.has_labels

    @property
    def batch_size(self) -> int:
        """The maximum number of real samples in a batch."""
        if not (self.source.stackable and self.runs_in_batches):
            return 1
        return fixed_batch(self.interface.inputs) or self.wanted_batch_size

    @cached_property
    def digest(self) -> str:
        """A hash of all that decides the batches, wherever the files lie."""
        inputs = [str(spec) for spec in self.interface.inputs]
        indices = hash_arrays([self.indices]).hex()
        return json_digest([self.source.digest, inputs, indices, self.batch_size, self.score_digest])

    @cached_property
    def unknown_token_share(self) -> float | None:
        """The share of tokens, special ones and padding apart, that the tokenizer does not know. None if not text."""
        counts = [self.source.unknown_tokens(int(index)) for index in self.some(_MAX_TOKENIZED, 0).indices]
        if not (found := [count for count in counts if count is not None]):
            return None
        unknown, total = np.sum(found, axis=0).tolist()
        return float(unknown / total) if total else 1.0  # No token is left where the tokenizer drops what it lacks.

    def take(self, positions: Sequence[int] | np.ndarray) -> "Samples":
        return replace(self, indices=self.indices[np.asarray(positions, dtype=np.int64)])

    def some(self, count: int, seed: int) -> "Samples":
        """Return up to `count` samples drawn from all over the selection, with sentence pairs kept together."""
        group = 2 if self.source.paired else 1
        drawn = np.random.RandomState(seed).permutation(len(self) // group)[: count // group]
        return self.take((drawn[:, None] * group + np.arange(group)).ravel())

    def with_batch_size(self, size: int) -> "Samples":
        """Ask for batches of this size. A size that is built into the model wins."""
        require_positive("The batch size", size)
        return replace(self, wanted_batch_size=size)

    def batches(self) -> Iterator[Batch]:
        """Yield the samples in order. A batch ends early where the shape changes."""
        size, padding = self.batch_size, self.source.padding
        waiting: list[Sample] = []
        for index in self.indices:
            sample = self.source.read(int(index))
            if waiting and not can_share(waiting[0], sample, padding):
                yield self._batch(waiting)
                waiting = []
            waiting.append(sample)
            if len(waiting) == size:
                yield self._batch(waiting)
                waiting = []
        if waiting:
            yield self._batch(waiting)

    def _batch(self, samples: list[Sample]) -> Batch:
        batch = collate(samples, self.interface, self.source.padding)
        return batch if self.mask is None else replace(batch, visible=batch.inputs[self.mask[0]] == self.mask[1])


def first(samples: Samples, most: int) -> Samples:
    return samples.take(range(min(most, len(samples))))
