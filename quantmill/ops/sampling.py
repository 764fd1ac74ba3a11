"""Ops that read an image at computed coordinates."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from quantmill.ops.conversion import integers, upcast
from quantmill.ops.registry import NotNative, Role, register_op
from quantmill.ops.windows import Ints, Window, along, pad_last_axes, per_channel

_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}
_REGIONS_AT_ONCE = 64  # Bounds RoiAlign's memory.


@register_op("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    if not x.is_floating_point() or x.ndim not in ((4,) if "cubic" in mode else (4, 5)):
        raise NotNative
    wide = upcast(x)
    y = F.grid_sample(wide, grid.to(wide.dtype), _GRID_MODES.get(mode, mode), padding_mode, bool(align_corners))
    return y.to(x.dtype)


@register_op("AffineGrid", Role.DATA, Role.SHAPE)
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    sizes = integers(size)
    if align_corners and 1 in sizes[2:]:  # Torch centres a lone element; ONNX puts it at -1.
        raise NotNative
    return F.affine_grid(theta, sizes, bool(align_corners))


@register_op("RoiAlign", Role.DATA, Role.DATA, Role.INDEX)
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    if not len(regions):
        return x.new_zeros(0, x.shape[1], output_height, output_width)
    shifted = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else opset >= 16
    corners = upcast(regions) * spatial_scale - (0.5 if shifted else 0)
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    extents = extents if shifted else extents.clamp(min=1)
    pixels = x.permute(0, 2, 3, 1).contiguous()
    pooled = []
    for image, start, extent in zip(*(t.split(_REGIONS_AT_ONCE) for t in (images, starts, extents)), strict=True):
        rows = _bin_taps(start[:, 1], extent[:, 1], x.shape[2], output_height, sampling_ratio)
        columns = _bin_taps(start[:, 0], extent[:, 0], x.shape[3], output_width, sampling_ratio)
        pooled.append(_pool_bins(pixels, image, rows, columns, mode))
    return torch.cat(pooled).permute(0, 3, 1, 2).to(x.dtype)


def _bin_taps(start: Tensor, extent: Tensor, size: int, bins: int, sampling_ratio: int) -> tuple[Tensor, ...]:
    """Along one axis, return the pixels and weights of each (region, bin, tap), and each region's samples a bin."""
    start, step = start[:, None, None], extent[:, None, None] / bins
    counts = torch.full_like(step, sampling_ratio) if sampling_ratio else step.detach().ceil()
    samples = torch.arange(sampling_ratio or max(int(counts.max()), 1), device=start.device)
    # A region with fewer samples than the most repeats its last, which leaves a maximum as it is.
    offsets = (samples.minimum(counts - 1) + 0.5) * step / counts.clamp(min=1)
    points = start + torch.arange(bins, device=start.device)[:, None] * step + offsets
    inside = (points >= -1) & (points <= size) & (counts > 0)
    points = points.clamp(0, size - 1)
    low, fraction = points.long(), points.frac()
    pixels = torch.cat([low, (low + 1).clamp(max=size - 1)], -1)
    weights = torch.cat([(1 - fraction) * inside, fraction * inside], -1)
    return pixels, weights, ((samples < counts) / counts.clamp(min=1)).repeat(1, 1, 2)


def _pool_bins(
    pixels: Tensor, images: Tensor, rows: tuple[Tensor, ...], columns: tuple[Tensor, ...], mode: str
) -> Tensor:
    (ys, y_weights, y_shares), (xs, x_weights, x_shares) = rows, columns
    if mode == "avg":
        y_weights, x_weights = y_weights * y_shares, x_weights * x_shares
    pooled, combine = None, torch.add if mode == "avg" else torch.maximum
    for y, y_weight in zip(ys.unbind(-1), y_weights.unbind(-1), strict=True):
        weights = y_weight[:, :, None, None] * x_weights[:, None]
        terms = pixels[images[:, None, None, None], y[:, :, None, None], xs[:, None]] * weights[..., None]
        # ONNX's maximum is over the weighted corners, not over the interpolated samples.
        row = terms.sum(3) if mode == "avg" else terms.amax(3)
        pooled = row if pooled is None else combine(pooled, row)
    assert pooled is not None
    return pooled


@register_op("DeformConv", Role.DATA, Role.WEIGHT, weight_axis=0)
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    modulation: Tensor | None = None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    if x.ndim != 4:
        raise NotNative
    window = Window.over(x.shape[2:], weight.shape[2:], strides, dilations, pads, "NOTSET")
    height, width = offsets.shape[2:]
    shifts = upcast(offsets).reshape(-1, *window.kernel, 2, height, width)
    grid = torch.stack([_deformed(shifts, window, axis, x.shape[2 + axis]) for axis in (1, 0)], -1)
    planes = upcast(x).unflatten(1, (offset_group, -1)).flatten(0, 1)
    patches = F.grid_sample(planes, grid.flatten(1, 3), align_corners=False).to(x.dtype)
    if modulation is not None:
        patches = patches * modulation.reshape(-1, 1, *patches.shape[2:])
    patches = patches.reshape(len(x), x.shape[1] * window.kernel[0] * window.kernel[1], height, width)
    y = F.conv2d(patches, weight.reshape(len(weight), -1, 1, 1), groups=group)
    return y if bias is None else y + per_channel(bias, y)


def _deformed(shifts: Tensor, window: Window, axis: int, size: int) -> Tensor:
    """Return one coordinate, from -1 to 1, of each (plane, kernel row, kernel column, row, column)."""
    taps = torch.arange(window.kernel[axis], device=shifts.device) * window.dilations[axis]
    places = torch.arange(shifts.shape[4 + axis], device=shifts.device) * window.strides[axis] - window.before[axis]
    points = shifts[:, :, :, axis] + along(taps, 1 + axis, 5) + along(places, 3 + axis, 5)
    return (2 * points + 1) / size - 1


@register_op("Col2Im", Role.DATA, Role.SHAPE, Role.SHAPE)
def col2im(
    columns: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    sizes = integers(image_shape)
    if len(sizes) != 2 or not columns.is_floating_point():
        raise NotNative
    window = Window.over(sizes, integers(block_shape), strides, dilations, pads, "NOTSET")
    padded = tuple(sum(parts) for parts in zip(sizes, window.before, window.after, strict=True))
    y = F.fold(columns, padded, tuple(window.kernel), tuple(window.dilations), 0, tuple(window.strides))
    return pad_last_axes(y, [-amount for amount in window.before], [-amount for amount in window.after])
