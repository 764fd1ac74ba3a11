"""Samples from arrays, in files or in memory."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantmill.data.input_shapes import (
    all_stackable,
    matches,
    require_convertible,
    require_names,
    require_no_extra_axis,
)
from quantmill.data.io.folders import label_files
from quantmill.data.io.npy import ARRAY_SUFFIXES, CHUNK_BYTES, StoredArray, open_arrays
from quantmill.data.io.spill import Spill
from quantmill.data.readers import READERS, Request
from quantmill.data.source import LABELS, Sample, Source, counted
from quantmill.errors import InputError
from quantmill.graph.interface import Interface, TensorSpec

Array = Any  # A StoredArray, a numpy array or a torch tensor: it has a shape, and can be sliced along axis 0.
_UNNAMED = "arr_0"  # What numpy.savez calls an array that is given without a name.


def to_numpy(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
        return value.numpy()
    try:
        return np.asarray(value)
    except ValueError:  # Rows of differing lengths; `require_convertible` refuses them.
        return np.empty(len(value), dtype=object)


def rows(array: Array, start: int, stop: int) -> np.ndarray:
    if not array.shape and not isinstance(array, StoredArray):
        return to_numpy(array)[None]
    return to_numpy(array[start:stop])


@dataclass(frozen=True)
class Shard:
    """Arrays that belong together: many samples along axis 0, or else just one."""

    arrays: dict[str, Array]
    count: int
    single: bool

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.arrays[name].shape[0 if self.single else 1 :])

    def value(self, name: str, index: int) -> np.ndarray:
        array = self.arrays[name]
        if not array.shape:  # A scalar holds for every sample.
            return rows(array, 0, 1).reshape(())
        return rows(array, 0, array.shape[0]) if self.single else rows(array, index, index + 1)[0, ...]


class ArraySource(Source):
    def __init__(self, interface: Interface, what: str) -> None:
        super().__init__()
        self.raw_values = True
        self._interface, self._what = interface, what
        self._shards: list[Shard] = []
        self._starts = [0]
        self._hash = hashlib.sha256()
        self._labels: np.ndarray | None = None

    def __len__(self) -> int:
        return self._starts[-1]

    def stored(self, index: int) -> Sample:
        shard, row = self._locate(index)
        return Sample({spec.name: shard.value(spec.name, row) for spec in self._interface.inputs}, self.label(index))

    def label(self, index: int) -> np.ndarray | None:
        if self._labels is not None:
            return self._labels[index, ...]
        shard, row = self._locate(index)
        return shard.value(LABELS, row) if self.has_labels else None

    def add(self, found: Mapping[str, Array] | Array, where: str, in_folder: bool = False) -> None:
        """Check and hash more samples, a chunk at a time."""
        arrays = dict(found) if isinstance(found, Mapping) else {only_input(self._interface, where).name: found}
        if len(self._interface.inputs) == 1 and arrays.keys() - {LABELS} == {_UNNAMED}:
            arrays[self._interface.inputs[0].name] = arrays.pop(_UNNAMED)
        ignored = require_names(arrays, self._interface, where)
        self.warnings = self.warnings or ignored
        specs: dict[str, TensorSpec | None] = {spec.name: spec for spec in self._interface.inputs}
        if LABELS in arrays:
            specs.setdefault(LABELS, None)
        arrays = {name: arrays[name] for name in specs}
        single = in_folder and _is_one_sample(arrays, self._interface)
        shard = Shard(arrays, 1 if single else _count(arrays, where), single)
        self.stackable &= all_stackable({name: shard.shape(name) for name in arrays}, self._interface, where)
        for spec in () if single else self._interface.inputs:
            require_no_extra_axis(spec, shard.shape(spec.name), where)
        for name, array in arrays.items():
            self._hash.update(f"{name}{tuple(array.shape)}{single}".encode())
            for chunk in _chunks(array):
                require_convertible(chunk, specs[name], where)
                self._hash.update(chunk.dtype.str.encode())
                self._hash.update(chunk.tobytes())
        if LABELS in arrays:
            self.note_shapes(tuple(shard.shape(spec.name) for spec in self._interface.inputs), shard.shape(LABELS))
        self._shards.append(shard)
        self._starts.append(len(self) + shard.count)

    def finish(self, request: Request | None = None) -> "ArraySource":
        labelled = [LABELS in shard.arrays for shard in self._shards]
        self.has_labels = all(labelled)
        if any(labelled) and not self.has_labels:
            self.warnings.append(f"Only some files in {self._what} hold labels, so none are used.")
        if request and not any(labelled) and all(shard.count == 1 for shard in self._shards):
            kept, labels = label_files(request.listing, request.settings.label_column, self.warnings)
            if labels is not None:
                self._shards = [self._shards[index] for index in kept]
                self._starts = list(range(len(kept) + 1))
                self._labels, self.classes, self.has_labels = labels.values, labels.classes, True
                self._hash.update(repr(kept).encode() + labels.values.tobytes())
        self.digest = self._hash.hexdigest()
        self.description = f"{counted(len(self), 'sample')} from arrays, used as they are"
        return self

    def _locate(self, index: int) -> tuple[Shard, int]:
        place = bisect_right(self._starts, index) - 1
        return self._shards[place], index - self._starts[place]


@READERS.register("array", suffixes=ARRAY_SUFFIXES, labels_csv=True)
def read_arrays(path: str, *, request: Request) -> Source:
    """Read one file, or a folder whose files each hold some samples or one input."""
    source, spill = ArraySource(request.interface, path), Spill(path)
    files = {name.removesuffix(".npy"): file for name, file in zip(request.listing.names, request.files, strict=True)}
    is_folder = request.listing.is_folder
    if is_folder and (LABELS in files or all(spec.name in files for spec in request.interface.inputs)):
        source.add({name: open_arrays(file, spill) for name, file in files.items()}, path)
        return source.finish()
    for file in request.files:
        source.add(open_arrays(file, spill), str(file), in_folder=is_folder)
    return source.finish(request)


def only_input(interface: Interface, where: str) -> TensorSpec:
    if len(interface.inputs) > 1:
        raise InputError(
            f"{where} gives one array without a name, but the model takes {', '.join(map(str, interface.inputs))}. "
            "Give one array for each input, under the input's name, as in an .npz."
        )
    return interface.inputs[0]


def _is_one_sample(arrays: Mapping[str, Array], interface: Interface) -> bool:
    """Return whether a file lacks the axis that counts samples, or is one feed of the model as it stands."""
    shapes = [(spec.shape, tuple(arrays[spec.name].shape)) for spec in interface.inputs if spec.shape is not None]
    if any(len(shape) < len(declared) for declared, shape in shapes):
        return True
    leading = {shape[0] for _, shape in shapes if shape}
    return len(leading) > 1 and 1 in leading and all(matches(declared, shape) for declared, shape in shapes)


def _count(arrays: Mapping[str, Array], where: str) -> int:
    counts = {name: int(array.shape[0]) for name, array in arrays.items() if array.shape}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"'{name}' has {count}" for name, count in counts.items())
        raise InputError(
            f"The arrays in {where} differ in their number of samples: {listed}. Axis 0 of each must count "
            "the samples; a value that is the same for all can go in data.fill."
        )
    return next(iter(counts.values()), 1)


def _chunks(array: Array) -> Iterator[np.ndarray]:
    total = array.shape[0] if array.shape else 1
    step = max(1, CHUNK_BYTES // (4 * max(1, math.prod(array.shape[1:]))))
    for start in range(0, total, step):
        yield rows(array, start, start + step)
