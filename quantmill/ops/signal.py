"""Fourier transforms and their windows. A last axis of size 2 holds real and imaginary parts."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from quantmill.ops.casts import torch_type
from quantmill.ops.conversion import upcast
from quantmill.ops.registry import Role, register_op


@register_op("DFT", Role.DATA, Role.SHAPE, Role.SHAPE)
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis_input: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    if opset >= 20:
        axis = -2 if axis_input is None else int(axis_input)
    points, axis = None if length is None else int(length), axis % x.ndim
    if inverse and onesided:
        return torch.fft.irfft(_numbers(x), points, axis).unsqueeze(-1).to(x.dtype)
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return _parts(transform(_numbers(x), points, axis)).to(x.dtype)


@register_op("STFT", Role.DATA, Role.SHAPE, Role.DATA, Role.SHAPE)
def stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    signal = upcast(x) if x.ndim == 2 else _numbers(x)  # Torch's exporter leaves out a real signal's last axis.
    width = len(window) if window is not None else x.shape[1] if length is None else int(length)
    frames = signal.unfold(1, width, int(step))
    spectra = frames if window is None else frames * window
    spectra = torch.fft.fft(spectra) if signal.is_complex() or not onesided else torch.fft.rfft(spectra)
    return _parts(spectra[..., : width // 2 + 1] if onesided else spectra).to(x.dtype)


@register_op("HannWindow", Role.SHAPE)
def hann_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum([0.5, -0.5], int(size), periodic, output_datatype)


@register_op("HammingWindow", Role.SHAPE)
def hamming_window(
    size: Tensor, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, periodic: int = 1, opset: int
) -> Tensor:
    return _cosine_sum([alpha, -beta] if opset >= 29 else [25 / 46, -21 / 46], int(size), periodic, output_datatype)


@register_op("BlackmanWindow", Role.SHAPE)
def blackman_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum([0.42, -0.5, 0.08], int(size), periodic, output_datatype)


def _cosine_sum(coefficients: Sequence[float], size: int, periodic: int, onnx_type: int) -> Tensor:
    angles = 2 * math.pi * torch.arange(size, dtype=torch.float64) / (size if periodic else size - 1)
    terms = [coefficient * torch.cos(harmonic * angles) for harmonic, coefficient in enumerate(coefficients)]
    return torch.stack(terms).sum(0).to(torch_type(onnx_type))


def _numbers(x: Tensor) -> Tensor:
    x = upcast(x)
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


def _parts(numbers: Tensor) -> Tensor:
    return torch.view_as_real(numbers.resolve_conj())
