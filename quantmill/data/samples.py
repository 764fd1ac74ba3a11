"""A lazy, ordered selection of a source's samples, and its batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np

from quantmill.data.input_shapes import batch_axis, fixed, fixed_batch
from quantmill.data.nested import boxed
from quantmill.data.source import LABELS, Sample, Source, hash_arrays
from quantmill.errors import require_positive
from quantmill.graph.interface import Interface
from quantmill.storage import json_digest

_MAX_TOKENIZED = 1024

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, np.ndarray]
    labels: np.ndarray | None  # One for each real sample. Maps and lists of arrays are objects in it.
    count: int  # Real samples.
    padding: int = 0  # Repeats after them, which fill the model's fixed batch.
    visible: np.ndarray | None = None  # By sample and position: False at masked padding.
    indices: tuple[int, ...] = ()  # Of the real samples, in their source.

    @property
    def is_tokens(self) -> bool:
        """Whether every input is a row of integers for each sample, all of one length."""
        arrays = self.inputs.values()
        is_integer = all(array.dtype.kind in "ib" and array.ndim == 2 for array in arrays)
        return is_integer and len({array.shape for array in arrays}) == 1

    def unmasked(self, tensor: Tensor) -> Tensor:
        """Return the visible positions as rows, if the tensor has a vector for each position; else all of it."""
        visible = self.visible_in(tensor)
        return tensor if visible is None else cast(Any, tensor)[visible]

    def visible_in(self, tensor: Any) -> np.ndarray | None:
        """Return `visible` in the shape of all but the tensor's last axis, if it has that shape and masks some."""
        if self.visible is None or self.visible.all() or not self.visible.any():
            return None
        layouts = self.visible, self.visible.T, self.visible.ravel()
        return next((visible for visible in layouts if tuple(tensor.shape[:-1]) == visible.shape), None)

    def trim(self, output: Tensor) -> Tensor:
        """Drop the padding from axis 0 of an array or tensor. An output with no batch axis is left whole."""
        shape = getattr(output, "shape", ())
        size = self.count + self.padding
        if not self.padding or not shape or shape[0] % size:
            return output
        return cast(Any, output)[: shape[0] // size * self.count]


@dataclass(frozen=True, eq=False)
class Samples:
    source: Source
    interface: Interface
    indices: np.ndarray
    wanted_batch_size: int
    score_digest: str = ""  # Of the code of the user's own score, where these samples are scored with it.
    mask: tuple[str, int] | None = None  # The attention mask's name, and its value at unmasked positions.
    runs_in_batches: bool = True  # False where the model declares a dynamic batch axis, but takes only one sample.
    ragged_labels: bool = False  # Whether labels of different shapes share a batch, as an array of objects.
    probe: Mapping[str, Any] | None = None  # One batch's inputs and float outputs, which show the model's task.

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
        waiting: dict[int, Sample] = {}  # By position, as a sample may be repeated.
        for position, index in enumerate(self.indices):
            sample = self.source.read(int(index))
            if waiting and not _can_share(waiting[position - len(waiting)], sample, padding, self.ragged_labels):
                yield self._batch(waiting)
                waiting = {}
            waiting[position] = sample
            if len(waiting) == size:
                yield self._batch(waiting)
                waiting = {}
        if waiting:
            yield self._batch(waiting)

    def _batch(self, by_position: dict[int, Sample]) -> Batch:
        samples, indices = list(by_position.values()), tuple(self.indices[list(by_position)].tolist())
        batch = replace(_collate(samples, self.interface, self.source.padding), indices=indices)
        if self.ragged_labels and self.source.has_ragged_labels and batch.labels is not None:
            batch = replace(batch, labels=boxed([sample.label for sample in samples]))  # Also where they could stack.
        return batch if self.mask is None else replace(batch, visible=batch.inputs[self.mask[0]] == self.mask[1])


def first(samples: Samples, most: int) -> Samples:
    return samples.take(range(min(most, len(samples))))


def _collate(samples: Sequence[Sample], interface: Interface, padding: Mapping[str, int]) -> Batch:
    shapes = {name: value.shape for name, value in samples[0].inputs.items()}
    axes = {spec.name: batch_axis(spec, shapes[spec.name], interface, "the data") for spec in interface.inputs}
    size = fixed_batch([spec for spec in interface.inputs if axes[spec.name] == 0]) or len(samples)
    inputs = {}
    for spec in interface.inputs:
        rows = _padded([sample.inputs[spec.name] for sample in samples], padding.get(spec.name))
        axis = axes[spec.name]
        if axis is None:
            value = rows[0]
        else:
            copies = (spec.shape and fixed(spec.shape[axis])) or size
            value = np.stack([rows[index % len(rows)] for index in range(copies)], axis)
        inputs[spec.name] = np.array(value, dtype=spec.dtype, order="C", copy=True if axis is None else None)
    labels = [sample.label for sample in samples if sample.label is not None]
    labels = _padded(labels, padding.get(LABELS)) if labels else []
    stacked = None if not labels else np.stack(labels) if len({row.shape for row in labels}) == 1 else boxed(labels)
    return Batch(inputs, stacked, len(samples), size - len(samples))


def _can_share(first: Sample, other: Sample, padding: Mapping[str, int], ragged_labels: bool) -> bool:
    """Return whether two samples have the same shapes, apart from those that may be padded."""
    is_free = ragged_labels or LABELS in padding
    if not is_free and np.shape(cast(Any, first.label)) != np.shape(cast(Any, other.label)):
        return False
    return all(name in padding or value.shape == other.inputs[name].shape for name, value in first.inputs.items())


def _padded(rows: list[np.ndarray], value: int | None) -> list[np.ndarray]:
    if value is None or len(rows) == 1:
        return rows
    longest = max(len(row) for row in rows)
    return [np.pad(row, (0, longest - len(row)), constant_values=value) for row in rows]
