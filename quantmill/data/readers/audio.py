"""Audio files as a waveform, or as the log-mel features that Whisper takes."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantmill.data.input_shapes import fixed, is_float
from quantmill.data.io.folders import FileSource
from quantmill.data.io.transcripts import find_transcripts
from quantmill.data.readers import READERS, Request
from quantmill.data.source import Annotations, counted, listed
from quantmill.errors import InputError
from quantmill.graph.interface import Interface, TensorSpec
from quantmill.settings.data import DataSettings

_FRAME, _HOP, _BANDS, _FRAMES = 400, 160, 80, 3000  # Whisper's STFT.
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3")
_MAX_RATE = 768_000
_LONGEST_TRANSCRIBED = 60  # Seconds. The memory that attention takes grows with the square of the length.
_BLOCK = 2**22
_UNKNOWN_SIZE = 0x7FFF0000  # A recorder that writes to a pipe cannot know the size, and states 2 or 4 GiB.
# libsndfile shortens a truncated WAV or OGG file to what is there, and says so only in its log.
_WAV_SIZES = re.compile(r"(?:data|Riff size) : (\d+) \(should be (\d+)\)")
_OGG_CUT = "lacks an end-of-stream bit"


class Recording(NamedTuple):
    rate: int
    frames: int
    truncated: bool


def _open_recording(path: Path) -> Recording:
    with _opened(path) as file:
        rate, stated, log = file.samplerate, file.frames, file.extra_info
        frames = stated if _has_last_frame(file) else _count_frames(path)
    if not frames or rate > _MAX_RATE:
        raise _unreadable(path, "its header is damaged" if frames else "it holds no sound")
    too_small = any(int(found) < int(size) < _UNKNOWN_SIZE for size, found in _WAV_SIZES.findall(log))
    # The length of an MP3 file may be an estimate.
    return Recording(rate, frames, too_small or _OGG_CUT in log or frames < 0.98 * stated)


@dataclass(frozen=True)
class AudioTransform:
    rate: int
    length: int
    padded: bool
    standardized: bool
    mel_bands: int | None

    def load(self, path: Path) -> np.ndarray:
        file = _open_recording(path)
        count = min(file.frames, math.ceil(self.length * file.rate / self.rate))
        with _opened(path) as stream:  # The middle, as the ends of a recording are often silent.
            sound = _read(stream, (file.frames - count) // 2, count).mean(axis=1)
        if not np.isfinite(sound).all():
            raise InputError(f"{path} holds NaN or infinity. Replace it or remove it.")
        if file.rate != self.rate:
            from scipy.signal import resample_poly

            sound = resample_poly(sound, self.rate, file.rate)[: self.length]
        if self.standardized:
            sound = (sound - sound.mean()) / np.sqrt(sound.var() + 1e-7)
        if self.padded:
            sound = np.pad(sound, (0, self.length - len(sound)))
        return (sound if self.mel_bands is None else log_mel(sound, self.rate, self.mel_bands)).astype(np.float32)

    def __str__(self) -> str:
        length = f"{'cut or padded to' if self.padded else 'at most'} {self.length / self.rate:g} s"
        steps = ["standardized"] * self.standardized + [f"{self.mel_bands} log-mel bands"] * bool(self.mel_bands)
        return ", ".join([f"mono at {self.rate} Hz", length, *steps])


@READERS.register("audio", suffixes=AUDIO_SUFFIXES, labels_csv=True)
class AudioSource(FileSource):
    warning = "Found {files} cut short: {names}. What is left of a truncated recording is used; copy it again."

    def __init__(self, path: str, *, request: Request) -> None:
        self._spec, data = _audio_input(request.interface, request.listing.root), request.settings
        self._transform = _transform(self._spec, data)
        transcribes, warnings = bool(request.config.keys() & {"alphabet", "generates"}), list[str]()
        transcripts = find_transcripts(request.listing, request, transcribes, warnings)
        is_whole = transcribes and transcripts is not None
        if is_whole and not self._transform.padded:
            longest = round(max(_LONGEST_TRANSCRIBED, data.seconds) * self._transform.rate)
            self._transform = replace(self._transform, length=longest)
        # Without is_folder, neither labels.csv nor the speakers' folders are taken for classes.
        listing = replace(request.listing, is_folder=False) if is_whole else request.listing
        super().__init__(listing, data.label_column, self._transform)
        self.warnings += warnings
        self.description = f"{counted(len(self), 'recording')}, {self._transform}"
        used = {
            "seconds": not self._transform.padded,
            "mel_bands": self._transform.mel_bands is not None and self._transform.mel_bands == data.mel_bands,
            "tokenizer": "alphabet" in request.config,
        }
        self.settings_used = frozenset(["sample_rate", "standardize", *(name for name in used if used[name])])
        self.annotate(self._of_whole_recordings(transcripts) if transcripts and is_whole else transcripts)

    def _of_whole_recordings(self, transcripts: Annotations) -> Annotations | None:
        """A transcript does not fit a recording of which the model hears only a part."""
        seconds = self._transform.length / self._transform.rate
        files = {index: _open_recording(self._root / self._names[index]) for index in transcripts.by_index}
        cut = dict.fromkeys(index for index, file in files.items() if file.frames / file.rate > seconds)
        if cut:
            self.warnings.append(
                f"Left out of the score, as over {seconds:g} s: {listed([self._names[index] for index in cut])}. "
                "Split such recordings, and their transcripts."
            )
        return replace(transcripts, by_index={at: text for at, text in transcripts.by_index.items() if at not in cut})

    def is_suspect(self, path: Path) -> bool:
        return _open_recording(path).truncated

    def load(self, path: Path) -> dict[str, np.ndarray]:
        values, shape = self._transform.load(path), self._spec.shape or ()
        if self._transform.mel_bands is None and len(shape) == 3:
            values = values[:, None] if shape[2] == 1 else values[None]
        return {self._spec.name: values}


def _takes_features(spec: TensorSpec) -> bool:
    shape = spec.shape or ()
    named = spec.name in ("input_features", "mel")
    return named and len(shape) == 3 and fixed(shape[1]) in (None, 80, 128) and fixed(shape[2]) in (None, _FRAMES)


def _audio_input(interface: Interface, root: Path) -> TensorSpec:
    for spec in interface.inputs:
        shape = (None, None) if spec.shape is None else spec.shape
        is_waveform = len(shape) in (1, 2) or (len(shape) == 3 and 1 in shape[1:])
        if is_float(spec) and (is_waveform or _takes_features(spec)):
            return spec
    raise InputError(
        f"{root} holds sound, but the model takes {', '.join(map(str, interface.inputs))}, which is no waveform. "
        "Compute the model's features yourself, and give them as an .npz or through data.loader."
    )


def _transform(spec: TensorSpec, data: DataSettings) -> AudioTransform:
    assert data.sample_rate
    shape = spec.shape or (None,)
    # Models like wav2vec2, which are trained on standardized clips, are exported with this name.
    standardized = spec.name == "input_values" if data.standardize is None else data.standardize
    if _takes_features(spec):
        bands = fixed(shape[1]) or data.mel_bands or _BANDS
        return AudioTransform(data.sample_rate, _FRAMES * _HOP, True, standardized, bands)
    length = fixed(shape[1] if len(shape) == 3 and shape[2] == 1 else shape[-1])
    most = max(1, round(data.seconds * data.sample_rate))
    return AudioTransform(data.sample_rate, length or most, length is not None, standardized, None)


def log_mel(sound: np.ndarray, rate: int, bands: int) -> np.ndarray:
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(sound, _FRAME // 2, "reflect"), _FRAME)[::_HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(_FRAME + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(_mel_filters(rate, bands) @ power.T, 1e-10))
    return (np.maximum(levels, levels.max() - 8) + 4) / 4


@cache
def _mel_filters(rate: int, bands: int) -> np.ndarray:
    """Return triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mel) and logarithmic above."""
    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(rate / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    frequencies = np.fft.rfftfreq(_FRAME, 1 / rate)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(frequencies, corner, [0, 2 / (corner[2] - corner[0]), 0]) for corner in corners])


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
