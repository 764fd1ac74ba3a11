"""The samples of a torch DataLoader, one by one, whatever its batch size and its shuffling."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from quantmill.data.source import LABELS


def samples_of(loader: DataLoader[Any]) -> Iterable[Any]:
    """Its sampler says which samples count, and its `collate_fn` still prepares each."""
    if loader.batch_sampler is None:  # It does no batching.
        return loader
    if isinstance(loader.dataset, IterableDataset):
        return (_collated(loader, item) for item in loader.dataset)
    # The batch sampler of a loader with a batch size may drop the last samples.
    batches = loader.batch_sampler if loader.batch_size is None else [loader.sampler]
    return _Selection(loader, sorted({int(index) for batch in batches for index in batch}))


class _Selection(Sequence[Any]):
    def __init__(self, loader: DataLoader[Any], indices: list[int]) -> None:
        self._loader, self._indices = loader, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: Any) -> Any:
        return _collated(self._loader, self._loader.dataset[self._indices[position]])


def _collated(loader: DataLoader[Any], item: Any) -> Any:
    if loader.collate_fn is default_collate:
        return item
    batch = loader.collate_fn([item])
    if isinstance(batch, Mapping):
        return {name: _first(part, _label_of(item) if name == LABELS else None) for name, part in batch.items()}
    if not isinstance(batch, list | tuple):
        return _first(batch)
    return [_first(part, _label_of(item) if 0 < i == len(batch) - 1 else None) for i, part in enumerate(batch)]


def _label_of(item: Any) -> Any:
    if isinstance(item, Mapping):
        return item.get(LABELS)
    return item[-1] if isinstance(item, list | tuple) and len(item) > 1 else None


def _first(part: Any, label: Any = None) -> Any:
    """A part whose batch axis is not the first, or that has none, stays as the collate function made it.

    `label` is the part before it was collated. One that gained no axis was concatenated, as boxes often are.
    """
    if isinstance(part, Mapping):
        before = label if isinstance(label, Mapping) else {}
        return {name: _first(value, before.get(name)) for name, value in part.items()}
    if getattr(label, "ndim", 0) == getattr(part, "ndim", None) != 0:
        return part
    has_rows = isinstance(part, list | tuple) or getattr(part, "ndim", 0) > 0
    return part[0] if has_rows and len(part) == 1 else part
