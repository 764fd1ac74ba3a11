"""Arrays in .npy and .npz files, read a sample at a time. A memory map would keep what it touched resident."""

import math
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from quantmill.data.readers.spill import Spill, require_room
from quantmill.errors import InputError

CHUNK_BYTES = 2**22
_TILE = 1024
_ZIP_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of the name and the extra field that follow it.


@dataclass(frozen=True)
class StoredArray:
    shape: tuple[int, ...]
    dtype: np.dtype
    fetch: Callable[[int, int], bytes]
    offset: int
    reversed_axes: bool = False  # Whether each sample is in Fortran order.

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0] if self.shape else 1)
        rest = self.shape[1:]
        size = math.prod(rest) * self.dtype.itemsize
        values = np.frombuffer(self.fetch(self.offset + start * size, (stop - start) * size), self.dtype)
        if self.reversed_axes:
            return values.reshape(stop - start, *rest[::-1]).transpose(0, *range(len(rest), 0, -1))
        return values.reshape(stop - start, *rest)


def open_arrays(path: Path, spill: Spill) -> dict[str, StoredArray] | StoredArray:
    """Return the named arrays of an .npz, or the one array of an .npy."""
    try:
        with path.open("rb") as file:
            if file.read(2) == b"PK":
                return _members(path, file, spill)
            file.seek(0)
            shape, fortran, dtype = _header(file, path.stat().st_size, str(path))
            array = StoredArray(shape, dtype, partial(_read, path), file.tell())
            return _by_sample(array, spill) if fortran else array
    except InputError:
        raise
    except (ValueError, EOFError, RuntimeError, TokenError, struct.error, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is empty, cut short or not an array file ({error}). Save it again with numpy.savez or numpy.save."
        ) from error


def _members(path: Path, file: IO[bytes], spill: Spill) -> dict[str, StoredArray]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        require_room(sum(m.file_size for m in members if m.compress_type != zipfile.ZIP_STORED), str(path))
        for member in members:
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as stream:
                shape, fortran, dtype = _header(stream, member.file_size, f"'{name}' in {path}")
                if member.compress_type == zipfile.ZIP_STORED:
                    lengths = _ZIP_HEADER.unpack(_read(path, member.header_offset, _ZIP_HEADER.size))
                    start = member.header_offset + _ZIP_HEADER.size + sum(lengths) + stream.tell()
                    array = StoredArray(shape, dtype, partial(_read, path), start)
                    while stream.read(CHUNK_BYTES):  # Reading to the end checks the CRC.
                        pass
                else:
                    array = StoredArray(shape, dtype, spill.read, spill.size)
                    while chunk := stream.read(CHUNK_BYTES):
                        spill.append(chunk)
            arrays[name] = _by_sample(array, spill) if fortran else array
    return arrays


def _header(stream: IO[bytes], size: int, what: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(stream) == (1, 0) else formats.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    if dtype.hasobject:
        raise InputError(
            f"{what} is an object array, which only pickle can load. Save plain numbers; "
            "for samples of differing shapes, use a folder with one file each."
        )
    if min(shape, default=0) < 0 or stream.tell() + math.prod(shape) * dtype.itemsize > size:
        raise EOFError(f"too few bytes for shape {list(shape)}")
    return shape, fortran, dtype


def _read(path: Path, offset: int, size: int) -> bytes:
    # Opened for each read, since a folder may hold more files than a process can keep open.
    try:
        with path.open("rb") as file:
            file.seek(offset)
            content = file.read(size)
    except OSError as error:
        raise InputError(f"{path} can no longer be read ({error.strerror}). Leave it in place during a run.") from error
    if len(content) < size:
        raise InputError(f"{path} is shorter than its header says. Save it again, and leave it alone during a run.")
    return content


def _by_sample(array: StoredArray, spill: Spill) -> StoredArray:
    """Copy a Fortran-ordered array, whose samples are interleaved, so that each sample is in one piece."""
    if len(array.shape) < 2:
        return array
    samples, width, item = array.shape[0], math.prod(array.shape[1:]), array.dtype.itemsize
    start = spill.reserve(samples * width * item)
    for first in range(0, samples, _TILE):
        count = min(_TILE, samples - first)
        for left in range(0, width, _TILE):
            places = range(left, min(left + _TILE, width))
            if count == samples:
                content = array.fetch(array.offset + left * samples * item, len(places) * samples * item)
            else:
                content = b"".join(
                    array.fetch(array.offset + (p * samples + first) * item, count * item) for p in places
                )
            for row, values in enumerate(np.frombuffer(content, array.dtype).reshape(-1, count).T):
                spill.write(start + ((first + row) * width + left) * item, values.tobytes())
    return replace(array, fetch=spill.read, offset=start, reversed_axes=True)
