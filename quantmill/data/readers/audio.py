"""Audio files as a waveform, or as the log-mel features that Whisper takes."""

import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from quantmill.data.input_shapes import fixed, is_float
from quantmill.data.readers.audio_file import open_recording
from quantmill.data.readers.files import FileSource
from quantmill.data.readers.folders import Listing
from quantmill.data.source import counted
from quantmill.errors import InputError
from quantmill.graph.interface import Interface, TensorSpec
from quantmill.settings.data import DataSettings

_FRAME, _HOP, _BANDS, _FRAMES = 400, 160, 80, 3000  # Whisper's analysis.


@dataclass(frozen=True)
class Clip:
    rate: int
    length: int
    padded: bool
    standardized: bool
    mel_bands: int | None

    def load(self, path: Path) -> np.ndarray:
        file = open_recording(path)
        count = min(file.frames, math.ceil(self.length * file.rate / self.rate))
        sound = file.read((file.frames - count) // 2, count)  # The ends of a recording are often silent.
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


class AudioSource(FileSource):
    flaw = "Found {files} cut short: {names}. What is left of a truncated recording is used; copy it again."

    def __init__(self, listing: Listing, interface: Interface, data: DataSettings) -> None:
        self._spec = _audio_input(interface, listing.root)
        self._clip = _clip(self._spec, data)
        super().__init__(listing, self._clip)
        self.description = f"{counted(len(self), 'recording')}, {self._clip}"
        self.settings_used = frozenset(["sample_rate", "standardize"] + ["seconds"] * (not self._clip.padded))

    def is_flawed(self, path: Path) -> bool:
        return open_recording(path).truncated

    def load(self, path: Path) -> dict[str, np.ndarray]:
        values, shape = self._clip.load(path), self._spec.shape or ()
        if self._clip.mel_bands is None and len(shape) == 3:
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


def _clip(spec: TensorSpec, data: DataSettings) -> Clip:
    shape = spec.shape or (None,)
    # wav2vec2 and its kin, which are trained on standardized clips, are exported with this name.
    standardized = spec.name == "input_values" if data.standardize is None else data.standardize
    if _takes_features(spec):
        return Clip(data.sample_rate, _FRAMES * _HOP, True, standardized, fixed(shape[1]) or _BANDS)
    length = fixed(shape[1] if len(shape) == 3 and shape[2] == 1 else shape[-1])
    most = max(1, round(data.seconds * data.sample_rate))
    return Clip(data.sample_rate, length or most, length is not None, standardized, None)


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
