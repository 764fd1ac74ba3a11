"""The base of formats with one file for each sample."""

import hashlib
from abc import abstractmethod
from pathlib import Path

import numpy as np

from quantmill.data.io.folders import label_files
from quantmill.data.readers import Request
from quantmill.data.source import Sample, Source, counted, listed
from quantmill.progress import track
from quantmill.storage import file_digest


class FileSource(Source):
    warning: str  # The warning about files that `is_suspect` picks out, with {files} and {names} to fill in.

    def __init__(self, request: Request, transform: object) -> None:
        """Check and hash every file. The `repr` of `transform` must cover all that affects the values."""
        super().__init__()
        listing = request.listing
        kept, labels = label_files(listing, request.settings.label_column, self.warnings)
        self._root, self._names = listing.root, [listing.names[index] for index in kept]
        self._labels = None if labels is None else labels.values
        self.has_labels, self.classes = labels is not None, labels.classes if labels else ()
        self._hashes: list[bytes] = []
        suspect = []
        for name in track(self._names, "Reading the data", len(self._names)):
            if self.is_suspect(self._root / name):
                suspect.append(name)
            self._hashes.append(bytes.fromhex(file_digest(self._root / name)))
        if suspect:
            files = f"{counted(len(suspect), 'file')} in {self._root}"
            self.warnings.append(self.warning.format(files=files, names=listed(suspect)))
        truth = b"" if labels is None else labels.values.tobytes() + str(len(labels.classes)).encode()
        self.digest = hashlib.sha256(repr(transform).encode() + b"".join(self._hashes) + truth).hexdigest()

    @abstractmethod
    def is_suspect(self, path: Path) -> bool:
        """Refuse a file that cannot be used, and return whether a usable one gets `warning`."""

    @abstractmethod
    def load(self, path: Path) -> dict[str, np.ndarray]: ...

    def __len__(self) -> int:
        return len(self._names)

    def stored(self, index: int) -> Sample:
        return Sample(self.load(self._root / self._names[index]), self.label(index))

    def label(self, index: int) -> np.ndarray | None:
        return None if self._labels is None else self._labels[index, ...]

    def name(self, index: int) -> str:
        return self._names[index]

    def fingerprint(self, index: int) -> bytes:
        return self._hashes[index]
