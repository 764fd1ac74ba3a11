"""WAV files of integer or float samples. The standard library reads no floats, and SciPy reads only whole files."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantmill.errors import InputError

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_HIGHEST_RATE = 768_000


@dataclass(frozen=True)
class Wav:
    path: Path
    rate: int
    channels: int
    width: int  # Bytes in one value.
    floating: bool
    offset: int
    frames: int

    def read(self, start: int, count: int) -> np.ndarray:
        """Return the mean of the channels, from -1 to 1."""
        with self.path.open("rb") as file:
            file.seek(self.offset + start * self.channels * self.width)
            content = file.read(count * self.channels * self.width)
        if self.floating:
            values = np.frombuffer(content, f"<f{self.width}")
        elif self.width == 1:
            values = np.frombuffer(content, np.uint8) / 128 - 1
        else:  # Zeros in the low bytes make every width a 32-bit number.
            parts = np.frombuffer(content, np.uint8).reshape(-1, self.width)
            values = np.pad(parts, ((0, 0), (4 - self.width, 0))).view("<i4") / 2**31
        if not np.isfinite(values).all():
            raise InputError(f"{self.path} holds NaN or infinity. Replace it or remove it.")
        return values.reshape(-1, self.channels).mean(axis=1)


def open_wav(path: Path) -> Wav:
    try:
        return _parse(path)
    except (ValueError, struct.error) as error:
        reason = "it is cut short" if isinstance(error, struct.error) else error
        raise InputError(f"{path} cannot be read as WAV: {reason}. Save it as 16-bit PCM, or remove it.") from error


def _parse(path: Path) -> Wav:
    with path.open("rb") as file:
        if struct.unpack("<4s4x4s", file.read(12)) not in ((b"RIFF", b"WAVE"), (b"RF64", b"WAVE")):
            raise ValueError("it is in another format")
        layout = b""
        while (chunk := struct.unpack("<4sI", file.read(8)))[0] != b"data":
            end = file.tell() + chunk[1] + chunk[1] % 2
            if not chunk[0].strip(b"\0"):
                raise ValueError("its header is damaged")
            layout = file.read(min(chunk[1], 40)) if chunk[0] == b"fmt " else layout
            file.seek(end)
        offset = file.tell()
    kind, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", layout)
    if kind == _EXTENSIBLE:
        (kind,) = struct.unpack_from("<H", layout, 24)
    if bits not in {_PCM: (8, 16, 24, 32), _FLOAT: (32, 64)}.get(kind, ()):
        raise ValueError("it is compressed")
    if not channels or not 0 < rate <= _HIGHEST_RATE:
        raise ValueError("its header is damaged")
    # A recorder that writes to a pipe cannot know the size, and states the largest.
    frames = min(chunk[1], path.stat().st_size - offset) // (channels * bits // 8)
    if not frames:
        raise ValueError("it holds no sound")
    return Wav(path, rate, channels, bits // 8, kind == _FLOAT, offset, frames)
