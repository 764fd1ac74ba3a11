"""A temporary file that gives random access to data which can only be read in order."""

import shutil
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from quantmill.errors import InputError

MAX_BYTES = 64 * 2**30


def require_room(size: int, what: str) -> None:
    """Refuse to unpack more than the limit, or than the temporary folder can hold."""
    if size > MAX_BYTES:
        raise InputError(
            f"{what} unpacks to {size / 2**30:,.0f} GiB, above the limit of {MAX_BYTES // 2**30} GiB. "
            "Use a part of it: a few thousand samples are enough."
        )
    if size > shutil.disk_usage(tempfile.gettempdir()).free:
        raise InputError(
            f"{what} unpacks to {size / 2**30:,.1f} GiB, more than is free in {tempfile.gettempdir()}. "
            "Point TMPDIR at a larger disk, or use a part of the data."
        )


class Spill:
    """A list of byte strings that lie back to back on disk."""

    def __init__(self, what: str) -> None:
        self._what, self._lock, self._ends = what, threading.Lock(), array("q", [0])
        self._file: IO[bytes] | None = None

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:
        with self.open() as file:
            file.seek(self._ends[index])
            return file.read(self._ends[index + 1] - self._ends[index])

    @property
    def size(self) -> int:
        return self._ends[-1]

    def append(self, content: bytes) -> None:
        if self.size + len(content) > MAX_BYTES:
            require_room(self.size + len(content), self._what)
        with self.open() as file:
            file.seek(self.size)
            file.write(content)
            file.flush()
        self._ends.append(self.size + len(content))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yield the file to one thread at a time."""
        try:
            with self._lock:
                if self._file is None:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115 - open for as long as the samples live
                    weakref.finalize(self, self._file.close)
                yield self._file
        except OSError as error:
            raise InputError(
                f"{self._what} cannot be unpacked: {error.strerror}. Point TMPDIR at a disk with more room."
            ) from error
