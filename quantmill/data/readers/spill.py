"""A nameless temporary file that gives random access to what can only be read in order."""

import io
import shutil
import tempfile
import threading
import weakref
from array import array

import numpy as np

from quantmill.errors import InputError

MOST_BYTES = 64 * 2**30


def require_room(size: int, what: str) -> None:
    """Refuse to unpack more than the limit, or than the temporary folder can hold."""
    if size > MOST_BYTES:
        raise InputError(
            f"{what} unpacks to {size / 2**30:,.0f} GiB, above the limit of {MOST_BYTES // 2**30} GiB. "
            "Use a part of it: a few thousand samples are enough."
        )
    if size > shutil.disk_usage(tempfile.gettempdir()).free:
        raise InputError(
            f"{what} unpacks to {size / 2**30:,.1f} GiB, more than is free in {tempfile.gettempdir()}. "
            "Point TMPDIR at a larger disk, or use a part of the data."
        )


class Spill:
    def __init__(self, what: str) -> None:
        self._what = what
        self._file: io.BufferedRandom | None = None
        self._lock = threading.Lock()
        self.size = 0

    def reserve(self, size: int) -> int:
        """Return the offset of `size` new bytes."""
        offset, self.size = self.size, self.size + size
        if self.size > MOST_BYTES:
            require_room(self.size, self._what)
        return offset

    def write(self, offset: int, content: bytes) -> None:
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 - open for as long as the samples live
                weakref.finalize(self, self._file.close)
            if self._file.tell() != offset:
                self._file.seek(offset)
            try:
                self._file.write(content)
            except OSError as error:
                raise InputError(
                    f"{self._what} cannot be unpacked: {error.strerror}. Point TMPDIR at a disk with more room."
                ) from error

    def append(self, content: bytes) -> int:
        offset = self.reserve(len(content))
        self.write(offset, content)
        return offset

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            if self._file is None:
                return b""
            self._file.seek(offset)
            return self._file.read(size)


class Records:
    """A list of byte strings on disk, at eight bytes of memory each."""

    def __init__(self, what: str) -> None:
        self._spill = Spill(what)
        self._ends = array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:
        return self._spill.read(self._ends[index], self._ends[index + 1] - self._ends[index])

    def append(self, content: bytes) -> None:
        self._spill.append(content)
        self._ends.append(self._spill.size)

    def append_arrays(self, arrays: list[np.ndarray]) -> None:
        buffer = io.BytesIO()
        for value in arrays:
            np.save(buffer, value, allow_pickle=False)
        self.append(buffer.getvalue())

    def arrays(self, index: int) -> list[np.ndarray]:
        content = self[index]
        buffer, found = io.BytesIO(content), []
        while buffer.tell() < len(content):
            found.append(np.load(buffer, allow_pickle=False))
        return found
