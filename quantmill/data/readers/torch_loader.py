"""The samples of a torch DataLoader, one by one, whatever its batch size and its shuffling."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate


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
    return [_first(part) for part in batch] if isinstance(batch, list | tuple) else _first(batch)


def _first(part: Any) -> Any:
    """A part whose batch axis is not the first, or that has none, stays as the collate function made it."""
    if isinstance(part, Mapping):
        return {name: _first(value) for name, value in part.items()}
    has_rows = isinstance(part, list | tuple) or getattr(part, "ndim", 0) > 0
    return part[0] if has_rows and len(part) == 1 else part
