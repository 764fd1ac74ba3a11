"""Batches of activations, in memory up to a budget and on disk beyond it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from quantmill.errors import InputError


@dataclass(frozen=True)
class _Entry:
    held: dict[str, Any]
    size: int = 0
    file: Path | None = None


class ActivationCache:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._room = folder, max_bytes
        self._entries: dict[object, _Entry] = {}
        self._files = 0

    def __getitem__(self, key: object) -> dict[str, Any]:
        entry = self._entries[key]
        return entry.held | (load(entry.file.read_bytes()) if entry.file else {})

    def __setitem__(self, key: object, values: dict[str, Any]) -> None:
        if old := self._entries.pop(key, None):
            self._room += old.size
            if old.file:
                old.file.unlink()
        # A copy, as a view would keep the whole of its base. Contiguous, so that disk and memory give the same bits.
        tensors = {
            name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in values.items()
            if isinstance(value, torch.Tensor)
        }
        others = {name: value for name, value in values.items() if name not in tensors}
        size = sum(tensor.nbytes for tensor in tensors.values())
        if size <= self._room:
            self._room -= size
            self._entries[key] = _Entry(others | tensors, size)
        else:
            self._entries[key] = _Entry(others, file=self._spilled(tensors))

    def _spilled(self, tensors: dict[str, torch.Tensor]) -> Path:
        self._files += 1
        file = self._folder / f"{self._files}.safetensors"
        try:
            file.write_bytes(save(tensors))
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"The blocks' activations cannot be kept in {self._folder}: {error}. "
                "Point TMPDIR at a disk with more room. Training keeps more in memory with a higher train.cache_mb."
            ) from error
        return file


@contextmanager
def activation_cache(max_bytes: int) -> Iterator[ActivationCache]:
    with tempfile.TemporaryDirectory(prefix="quantmill-blocks-") as folder:
        yield ActivationCache(Path(folder), max_bytes)
