"""The base of formats with one file for each sample."""

import hashlib
from abc import abstractmethod
from pathlib import Path

import numpy as np

from quantmill.data.readers.folders import Listing, label_files
from quantmill.data.source import Sample, Source, counted, listed
from quantmill.progress import track
from quantmill.storage import file_digest

_HASH_BYTES = 32


class FileSource(Source):
    flaw: str  # The warning about files that `is_flawed` picks out, with {files} and {names} to fill in.

    def __init__(self, listing: Listing, recipe: object) -> None:
        """Check and hash every file. The `repr` of the recipe must state all that shapes the values."""
        super().__init__()
        kept, labels = label_files(listing, self.warnings)
        self._root, self._names = listing.root, [listing.names[index] for index in kept]
        self._labels = None if labels is None else labels.values
        self.has_labels, self.classes = labels is not None, labels.classes if labels else ()
        self._hashes = bytearray()
        flawed = []
        for name in track(self._names, "Reading the data", len(self._names)):
            if self.is_flawed(self._root / name):
                flawed.append(name)
            self._hashes += bytes.fromhex(file_digest(self._root / name))
        if flawed:
            files = f"{counted(len(flawed), 'file')} in {self._root}"
            self.warnings.append(self.flaw.format(files=files, names=listed(flawed)))
        truth = b"" if labels is None else labels.values.tobytes() + str(len(labels.classes)).encode()
        self.digest = hashlib.sha256(repr(recipe).encode() + self._hashes + truth).hexdigest()

    @abstractmethod
    def is_flawed(self, path: Path) -> bool:
        """Refuse a file that cannot be used, and return whether a usable one deserves the warning `flaw`."""

    @abstractmethod
    def load(self, path: Path) -> dict[str, np.ndarray]: ...

    def __len__(self) -> int:
        return len(self._names)

    def read(self, index: int) -> Sample:
        return Sample(self.load(self._root / self._names[index]), self.label(index))

    def label(self, index: int) -> np.ndarray | None:
        return None if self._labels is None else self._labels[index, ...]

    def name(self, index: int) -> str:
        return self._names[index]

    def fingerprint(self, index: int) -> bytes:
        return bytes(self._hashes[index * _HASH_BYTES : (index + 1) * _HASH_BYTES])
