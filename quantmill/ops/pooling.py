"""Pools."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from quantmill.ops.conversion import integers
from quantmill.ops.registry import NotNative, Role, register_op
from quantmill.ops.windows import AutoPad, Ints, Window, pad_last_axes

_MAX_POOLS: dict[int, Callable[..., Any]] = {3: F.max_pool1d, 4: F.max_pool2d, 5: F.max_pool3d}
_AVERAGE_POOLS: dict[int, Callable[..., Tensor]] = {3: F.avg_pool1d, 4: F.avg_pool2d}


@register_op("MaxPool", passive=True)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
    output_count: int = 1,
) -> Tensor | tuple[Tensor, Tensor]:
    if x.ndim not in _MAX_POOLS:
        raise NotNative
    pool = _MAX_POOLS[x.ndim]
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    real = x if x.is_floating_point() else x.float()
    if output_count == 1 and _torch_can_pad(window):
        return pool(real, window.kernel, window.strides, window.before, window.dilations, bool(ceil_mode)).to(x.dtype)
    after = _padding_after(x, window, ceil_mode)
    padded = pad_last_axes(real, window.before, after, -math.inf)
    y, picked = pool(padded, window.kernel, window.strides, 0, window.dilations, return_indices=True)
    if output_count == 1:
        return y.to(x.dtype)
    positions = pad_last_axes(_positions(x, storage_order), window.before, after)
    return y.to(x.dtype), positions.flatten(2).gather(2, picked.flatten(2)).reshape(y.shape)


@register_op("MaxUnpool", Role.DATA, Role.INDEX, Role.SHAPE)
def max_unpool(
    x: Tensor,
    positions: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = Window.over(x.shape[2:], kernel_shape, strides, None, pads, "NOTSET")
    axes = zip(x.shape[2:], window.strides, window.kernel, window.before, window.after, strict=True)
    inferred = [*x.shape[:2], *((size - 1) * stride + width - a - b for size, stride, width, a, b in axes)]
    shape = inferred if output_shape is None else integers(output_shape)
    return x.new_zeros(math.prod(shape)).scatter(0, positions.flatten(), x.flatten()).reshape(shape)


@register_op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if x.ndim in _AVERAGE_POOLS and _torch_can_pad(window) and window.spans == window.kernel:
        pool = _AVERAGE_POOLS[x.ndim]
        return pool(x, window.kernel, window.strides, window.before, bool(ceil_mode), bool(count_include_pad))
    after = _padding_after(x, window, ceil_mode)
    overhang = [total - declared for total, declared in zip(after, window.after, strict=True)]
    counted = pad_last_axes(x.new_ones(1, 1, *x.shape[2:]), window.before, window.after, count_include_pad)
    counts = _window_sums(pad_last_axes(counted, [0] * len(after), overhang), window)
    return _window_sums(pad_last_axes(x, window.before, after), window) / counts.clamp(min=1)


@register_op("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    padded = pad_last_axes(x, window.before, _padding_after(x, window, ceil_mode))
    return torch.linalg.vector_norm(_windows(padded, window), p, tuple(range(2 - x.ndim, 0)))


@register_op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.ndim)), keepdim=True)


@register_op("GlobalMaxPool", passive=True)
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(tuple(range(2, x.ndim)), keepdim=True)


@register_op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return torch.linalg.vector_norm(x, p, tuple(range(2, x.ndim)), keepdim=True)


def _window(
    x: Tensor,
    kernel: Ints,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: str,
    ceil_mode: int,
) -> Window:
    window = Window.over(x.shape[2:], kernel, strides, dilations, pads, auto_pad)
    has_gaps = any(stride > width + 1 for stride, width in zip(window.strides, kernel, strict=True))
    if auto_pad.startswith("SAME") and (has_gaps or window.spans != window.kernel):
        raise NotNative  # The runtime places these windows differently from ONNX's text.
    padded = map(sum, zip(x.shape[2:], window.before, window.after, strict=True))
    if any(size < span for size, span in zip(padded, window.spans, strict=True)) and not ceil_mode:
        raise NotNative  # The runtime may still give one window.
    return window


def _torch_can_pad(window: Window) -> bool:
    fits = all(pad <= width // 2 for pad, width in zip(window.before, window.kernel, strict=True))
    return fits and window.before == window.after


def _padding_after(x: Tensor, window: Window, ceil_mode: int) -> Ints:
    """Widen the padding so that the last, partial window of `ceil_mode` fits, unless it would start in padding."""
    if not ceil_mode:
        return window.after
    amounts = []
    for size, span, stride, before, after in zip(
        x.shape[2:], window.spans, window.strides, window.before, window.after, strict=True
    ):
        last_start = math.ceil((before + size + after - span) / stride) * stride
        if last_start >= before + size:
            last_start -= stride
        amounts.append(last_start + span - before - size)
    return amounts


def _windows(padded: Tensor, window: Window) -> Tensor:
    """Return a view with each window's elements on new trailing axes."""
    for axis, (span, stride, dilation) in enumerate(zip(window.spans, window.strides, window.dilations, strict=True)):
        padded = padded.unfold(2 + axis, span, stride)[..., ::dilation]
    return padded


def _window_sums(padded: Tensor, window: Window) -> Tensor:
    return _windows(padded, window).sum(tuple(range(2 - padded.ndim, 0)))


def _positions(x: Tensor, column_major: int) -> Tensor:
    numbers = torch.arange(x.numel(), device=x.device)
    if not column_major:
        return numbers.reshape(x.shape)
    return numbers.reshape(*x.shape[:2], *x.shape[:1:-1]).permute(0, 1, *range(x.ndim - 1, 1, -1))
