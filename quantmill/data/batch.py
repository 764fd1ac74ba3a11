"""Batches, and the collation of samples into them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from quantmill.data.input_shapes import batch_axis, fixed, fixed_batch
from quantmill.data.source import LABELS, Sample
from quantmill.graph.interface import Interface

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, np.ndarray]
    labels: np.ndarray | None  # One for each real sample.
    count: int  # Real samples.
    padding: int = 0  # Repeats after them, which fill the model's fixed batch.
    visible: np.ndarray | None = None  # By sample and position: False at masked padding.

    @property
    def is_tokens(self) -> bool:
        """Whether every input is a row of integers for each sample, all of one length."""
        arrays = self.inputs.values()
        is_integer = all(array.dtype.kind in "ib" and array.ndim == 2 for array in arrays)
        return is_integer and len({array.shape for array in arrays}) == 1

    def unmasked(self, tensor: Tensor) -> Tensor:
        """Return the visible positions as rows, if the tensor has a vector for each position; else all of it."""
        if self.visible is None or self.visible.all() or not self.visible.any():
            return tensor
        shape = tuple(cast(Any, tensor).shape)
        for visible in (self.visible, self.visible.T, self.visible.ravel()):
            if shape[:-1] == visible.shape:
                return cast(Any, tensor)[visible]
        return tensor

    def trim(self, output: Tensor) -> Tensor:
        """Drop the padding from axis 0 of an array or tensor. An output with no batch axis is left whole."""
        shape = getattr(output, "shape", ())
        size = self.count + self.padding
        if not self.padding or not shape or shape[0] % size:
            return output
        return cast(Any, output)[: shape[0] // size * self.count]


def collate(samples: Sequence[Sample], interface: Interface, padding: Mapping[str, int]) -> Batch:
    first = samples[0].inputs
    axes = {spec.name: batch_axis(spec, first[spec.name].shape, interface, "the data") for spec in interface.inputs}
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
    stacked = np.stack(_padded(labels, padding.get(LABELS))) if labels else None
    return Batch(inputs, stacked, len(samples), size - len(samples))


def can_share(first: Sample, other: Sample, padding: Mapping[str, int]) -> bool:
    """Return whether two samples have the same shapes, apart from those that may be padded."""
    if LABELS not in padding and np.shape(cast(Any, first.label)) != np.shape(cast(Any, other.label)):
        return False
    return all(name in padding or value.shape == other.inputs[name].shape for name, value in first.inputs.items())


def _padded(rows: list[np.ndarray], value: int | None) -> list[np.ndarray]:
    if value is None or len(rows) == 1:
        return rows
    longest = max(len(row) for row in rows)
    return [np.pad(row, (0, longest - len(row)), constant_values=value) for row in rows]
