"""Samples from Python objects: what the API is handed, and what the user's loader returns."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from quantmill.data.input_shapes import all_stackable, require_convertible, require_names
from quantmill.data.io.spill import Spill
from quantmill.data.nested import boxed, from_bytes, mapped, to_bytes
from quantmill.data.readers.arrays import ArraySource, only_input, to_numpy
from quantmill.data.source import LABELS, Columns, Sample, Source, counted, hash_arrays
from quantmill.errors import InputError
from quantmill.graph.interface import Interface
from quantmill.storage import json_digest

MAX_ITERATED = 1_000_000


def open_object(content: Any, interface: Interface, what: str, like: Columns | None = None) -> Source:
    """A data frame's columns are put in the order of `like`, the columns that were read from the data."""
    content = unbatched(content)
    if hasattr(content, "to_numpy"):  # A data frame is indexed by column.
        names, values = [str(name) for name in getattr(content, "columns", ())], np.asarray(content.to_numpy())
        if like and sorted(names) == sorted(like.features):
            names, values = list(like.features), values[:, [names.index(name) for name in like.features]]
        source = open_object(values, interface, what)
        source.columns = Columns(tuple(names)) if 1 < len(names) == len(set(names)) else None
        return source
    if isinstance(content, Mapping):
        content = {str(name): _as_array(value) for name, value in content.items()}
        if any(isinstance(value, list) for value in content.values()):
            return SequenceSource(_transposed(content, what), interface, what)
    elif not is_array(content):
        if isinstance(content, str | bytes) or not (isinstance(content, Iterable) or _is_indexed(content)):
            raise InputError(
                f"{what} is of type {type(content).__name__}. Give an array, a map of input names to arrays, "
                "or a sequence of samples."
            )
        return SequenceSource(content, interface, what)
    arrays = ArraySource(interface, what)
    arrays.add(content, what)
    return arrays.finish()


def unbatched(content: Any) -> Any:
    """Return a torch DataLoader's samples, and anything else as it is."""
    if not (_is_a(content, "DataLoader") and hasattr(content, "batch_sampler")):
        return content
    from quantmill.data.readers.torch_loader import samples_of  # The other readers need no torch.

    return samples_of(content)


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def fields(item: Any) -> list[Any]:
    """Return the parts of a sample such as (input, label). A list of plain numbers is one part."""
    has_parts = isinstance(item, list | tuple) and any(is_array(part) or isinstance(part, Mapping) for part in item)
    return list(item) if has_parts else [item]


class SequenceSource(Source):
    """Reads every sample once to check and hash it. Those of an iterator are spilled to disk."""

    def __init__(self, items: Any, interface: Interface, what: str) -> None:
        super().__init__()
        self._items, self._interface, self._what = items, interface, what
        self._records = None if _is_indexed(items) else Spill(what)
        self._count = labelled = 0
        self._is_nested = False  # Whether any label is. All then are, as an image without objects may have just [].
        digest = hashlib.sha256()
        for item in (items[index] for index in range(len(items))) if self._records is None else items:
            inputs, label = self._checked(item, f"sample {self._count} of {what}")
            is_nested = isinstance(label, dict | list)
            digest.update(hash_arrays([*inputs.values()] + ([] if label is None or is_nested else [label])))
            digest.update(_hash_nested(label) if is_nested else b"")
            self._is_nested |= is_nested
            if isinstance(label, np.ndarray):
                self.note_shapes(tuple(value.shape for value in inputs.values()), label.shape)
            labelled += label is not None
            self._count += 1
            if self._records is not None:
                if self._count > MAX_ITERATED:
                    raise InputError(f"{what} yields over {MAX_ITERATED:,} samples. Make it end sooner.")
                self._records.append(to_bytes([inputs, label]))
        self.has_labels = 0 < labelled == self._count
        if 0 < labelled < self._count:
            self.warnings.append(
                f"Only {labelled} of the {self._count} samples of {what} have labels, so none are used."
            )
        self.raw_values = True
        self.digest = digest.hexdigest()
        self.description = f"{counted(self._count, 'sample')} from {what}, used as they are"

    def __len__(self) -> int:
        return self._count

    def stored(self, index: int) -> Sample:
        if self._records is None:
            arrays = self._named(self._items[index], self._what)
            inputs = {spec.name: to_numpy(arrays[spec.name]) for spec in self._interface.inputs}
            label = _label(arrays[LABELS]) if self.has_labels else None
        else:
            inputs, label = from_bytes(self._records[index])
        if not self.has_labels:
            return Sample(inputs)
        return Sample(inputs, boxed([label]).reshape(()) if self._is_nested else label)

    def _named(self, item: Any, where: str) -> dict[str, Any]:
        parts, names = fields(item), [spec.name for spec in self._interface.inputs]
        if parts and isinstance(parts[0], Mapping):
            return dict(parts[0]) | dict(zip([LABELS], parts[1:], strict=False))
        if len(parts) == 1:
            return {only_input(self._interface, where).name: parts[0]}
        if len(parts) - len(names) not in (0, 1):
            raise InputError(f"{where} has {len(parts)} parts. Give {', '.join(names)}, and then a label if you like.")
        return dict(zip([*names, LABELS], parts, strict=False))

    def _checked(self, item: Any, where: str) -> tuple[dict[str, np.ndarray], Any]:
        arrays = self._named(item, where)
        ignored = require_names(arrays, self._interface, where)
        self.warnings = self.warnings or ignored
        inputs = {spec.name: to_numpy(arrays[spec.name]) for spec in self._interface.inputs}
        for spec in self._interface.inputs:
            require_convertible(inputs[spec.name], spec, where)
        self.stackable &= all_stackable({name: value.shape for name, value in inputs.items()}, self._interface, where)
        return inputs, _label(arrays.get(LABELS))


def _label(value: Any) -> Any:
    """Return an array or, as for a detector's targets, maps and lists of arrays. What is neither becomes None."""
    if isinstance(value, Mapping):
        return {str(name): _label(item) for name, item in value.items()}
    if (array := to_numpy(value)).dtype.kind in "biufU":
        return array
    return [_label(item) for item in value] if isinstance(value, list | tuple) else None


def _hash_nested(label: Any) -> bytes:
    return json_digest(mapped(lambda leaf: None if leaf is None else hash_arrays([leaf]).hex(), label)).encode()


def _is_indexed(items: Any) -> bool:
    # A torch IterableDataset inherits a __getitem__ that only raises.
    return hasattr(items, "__len__") and hasattr(items, "__getitem__") and not _is_a(items, "IterableDataset")


def _is_a(value: Any, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def _as_array(value: Any) -> Any:
    """Return an array, or a list of rows if they differ in shape."""
    if is_array(value) and not hasattr(value, "to_numpy"):
        return value
    if isinstance(value, list | tuple):
        found = [to_numpy(row) for row in value]
        return found if len({row.shape for row in found}) > 1 else np.asarray(found)
    return to_numpy(value)


def _transposed(columns: Mapping[str, Any], what: str) -> list[dict[str, Any]]:
    counts = {name: len(column) for name, column in columns.items() if isinstance(column, list) or column.shape}
    if len(set(counts.values())) > 1:
        raise InputError(f"The arrays in {what} differ in their number of samples: {counts}. Give each the same.")
    return [
        {name: column[index] if name in counts else column for name, column in columns.items()}
        for index in range(max(counts.values()))
    ]
