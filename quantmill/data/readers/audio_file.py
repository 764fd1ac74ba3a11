"""Audio files, decoded by soundfile, with the length that they really have."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantmill.errors import InputError

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3")
_HIGHEST_RATE = 768_000
_BLOCK = 2**22
_UNKNOWN_SIZE = 0x7FFF0000  # A recorder that writes to a pipe cannot know the size, and states 2 or 4 GiB.
# libsndfile shortens a truncated WAV or OGG file to what is there, and says so only in its log.
_WAV_SIZES = re.compile(r"(?:data|Riff size) : (\d+) \(should be (\d+)\)")
_OGG_CUT = "lacks an end-of-stream bit"


@dataclass(frozen=True)
class Recording:
    path: Path
    rate: int
    frames: int
    truncated: bool

    def read(self, start: int, count: int) -> np.ndarray:
        """Return the mean of the channels, from -1 to 1."""
        with _opened(self.path) as file:
            values = _read(file, start, count)
        if not np.isfinite(values).all():
            raise InputError(f"{self.path} holds NaN or infinity. Replace it or remove it.")
        return np.asarray(values.mean(axis=1))


def open_recording(path: Path) -> Recording:
    with _opened(path) as file:
        rate, stated, log = file.samplerate, file.frames, file.extra_info
        frames = stated if _has_last_frame(file) else _count_frames(path)
    if not frames or rate > _HIGHEST_RATE:
        raise _unreadable(path, "its header is damaged" if frames else "it holds no sound")
    too_small = any(int(found) < int(size) < _UNKNOWN_SIZE for size, found in _WAV_SIZES.findall(log))
    # The length of an MP3 file may be an estimate.
    return Recording(path, rate, frames, too_small or _OGG_CUT in log or frames < 0.98 * stated)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import soundfile

    path.open("rb").close()  # For a missing or forbidden file, libsndfile says only "System error".
    try:
        # soundfile fails to encode a name that is not UTF-8.
        with soundfile.SoundFile(os.fsencode(path) if os.name == "posix" else path) as file:
            yield file
    except soundfile.LibsndfileError as error:
        reason = error.error_string.rstrip(".")
        raise _unreadable(path, f"it is cut short, damaged or in another format ({reason})") from error


def _read(file: Any, start: int, count: int) -> np.ndarray:
    # An MP3 frame borrows bits from earlier ones, so what follows a seek is silent or garbled.
    first = max(start - _BLOCK, 0) if file.format == "MP3" else start
    skipped = file.seek(first) if first and file.seekable() else 0
    return np.asarray(file.read(start - skipped + count, always_2d=True)[start - skipped :])


def _has_last_frame(file: Any) -> bool:
    with suppress(RuntimeError):
        return len(_read(file, max(file.frames - 1, 0), 1)) == 1
    return False


def _count_frames(path: Path) -> int:
    with _opened(path) as file:
        return sum(iter(lambda: len(file.read(_BLOCK, "int16")), 0))


def _unreadable(path: Path, reason: str) -> InputError:
    return InputError(f"{path} cannot be read as audio: {reason}. Replace it or remove it.")
