"""Arrays in .npy and .npz files, read a few samples at a time. `numpy.load` reads a member of an .npz whole."""

import math
import struct
import zipfile
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from tokenize import TokenError
from typing import IO, Literal

import numpy as np

from quantmill.data.io.spill import Spill, require_room
from quantmill.errors import InputError

ARRAY_SUFFIXES = (".npz", ".npy")
CHUNK_BYTES = 2**22
_ZIP_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of the name and the extra field that follow it.


@dataclass(frozen=True)
class StoredArray:
    what: str
    shape: tuple[int, ...]
    dtype: np.dtype
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    offset: int = 0
    order: Literal["C", "F"] = "C"

    def __getitem__(self, rows: slice) -> np.ndarray:
        if 0 in self.shape:  # An empty range cannot be mapped.
            return np.empty(self.shape, self.dtype)[rows]
        # Mapped anew for each read: a lasting map keeps its pages resident, and a folder can hold any number of files.
        try:
            with self.open() as file:
                return np.array(np.memmap(file, self.dtype, "r", self.offset, self.shape or 1, self.order)[rows])
        except (OSError, ValueError) as error:
            raise InputError(f"{self.what} can no longer be read ({error}). Leave it alone during a run.") from error


def open_arrays(path: Path, spill: Spill) -> dict[str, StoredArray] | StoredArray:
    """Return the named arrays of an .npz, or the one array of an .npy. Compressed ones are unpacked to `spill`."""
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(b"PK"):
                return _members(path, file, spill)
            return _array(path, file, path.stat().st_size, str(path))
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
            name, in_place = member.filename.removesuffix(".npy"), member.compress_type == zipfile.ZIP_STORED
            file.seek(member.header_offset)
            start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
            with archive.open(member) as stream:
                array = _array(path, stream, member.file_size, f"'{name}' in {path}")
                unpacked = replace(array, open=spill.open, offset=spill.size)
                arrays[name] = replace(array, offset=start + array.offset) if in_place else unpacked
                while chunk := stream.read(CHUNK_BYTES):  # Reading to the end also checks the CRC.
                    if not in_place:
                        spill.append(chunk)
    return arrays


def _array(path: Path, stream: IO[bytes], size: int, what: str) -> StoredArray:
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
    return StoredArray(what, shape, dtype, lambda: path.open("rb"), stream.tell(), "F" if fortran else "C")
