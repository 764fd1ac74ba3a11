"""Resize, one axis at a time. Coordinates are worked out on the host in float32, as ONNX Runtime does."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from quantmill.ops.conversion import integers, is_given
from quantmill.ops.registry import NotNative, Role, register_op
from quantmill.ops.windows import Ints, along

_CROP = "tf_crop_and_resize"
_TORCH_MODES = {("linear", 3): "linear", ("linear", 4): "bilinear", ("linear", 5): "trilinear", ("cubic", 4): "bicubic"}
_TORCH_CUBIC_COEFFICIENT = -0.75


@dataclass(frozen=True)
class _Axis:
    index: int
    size: int
    resized: int
    scale: np.float32
    start: np.float32
    end: np.float32

    def sources(self, transformation: str) -> np.ndarray:
        """Return where in the input each element of the output lies."""
        steps, last, gaps = np.arange(self.resized, dtype=np.float32), self.size - 1, self.resized - 1
        if transformation == _CROP and gaps > 0:
            return self.start * last + steps * (self.end - self.start) * last / gaps
        if transformation == _CROP:
            return steps + 0.5 * (self.start + self.end) * last
        if transformation == "align_corners" or (transformation == "pytorch_half_pixel" and gaps == 0):
            return steps * last / max(gaps, 1)
        if transformation == "asymmetric":
            return steps / self.scale
        offset = np.float32(0)
        if transformation == "half_pixel_symmetric":
            offset = self.size / 2 * (1 - self.resized / (self.scale * self.size))
        return offset + (steps + 0.5) / self.scale - 0.5


def _only_picks(node: ir.Node) -> bool:
    attributes = node.attributes
    return attributes.get_string("mode", "nearest") == "nearest" and not attributes.get_float("extrapolation_value")


@register_op("Resize", Role.DATA, *[Role.SHAPE] * 3, passive=_only_picks, since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Literal[
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Tensor:
    if mode != "nearest" and not x.is_floating_point():
        raise NotNative
    transformation = coordinate_transformation_mode
    changed = _changed_axes(x, roi if transformation == _CROP else None, scales, sizes, axes, keep_aspect_ratio_policy)
    if mode == "nearest":
        y = _pick(x, {axis: _rounded(axis.sources(transformation), nearest_mode) for axis in changed})
    elif (
        not (antialias or exclude_outside)
        and cubic_coeff_a == _TORCH_CUBIC_COEFFICIENT
        and _torch_can_interpolate(x, changed, mode, transformation)
    ):
        corners = transformation == "align_corners"
        return F.interpolate(x, _shape(x, changed)[2:], mode=_TORCH_MODES[mode, x.ndim], align_corners=corners)
    else:
        y = x
        for axis in changed:
            stretch = max(1.0, 1 / float(axis.scale)) if antialias else 1.0
            taps, weights = _filter(axis.sources(transformation), stretch, mode, cubic_coeff_a)
            y = _blend(y, axis, taps, weights * (taps >= 0) * (taps < axis.size) if exclude_outside else weights)
    for axis in changed if transformation == _CROP else ():
        sources = torch.from_numpy(axis.sources(_CROP)).to(x.device)
        y = y.masked_fill(along((sources < 0) | (sources > axis.size - 1), axis.index, x.ndim), extrapolation_value)
    return y


def _changed_axes(
    x: Tensor, roi: Tensor | None, scales: Tensor | None, sizes: Tensor | None, axes: Ints, policy: str
) -> list[_Axis]:
    chosen = [axis % x.ndim for axis in axes or range(x.ndim)]
    before = np.array([x.shape[axis] for axis in chosen], np.float32)
    if is_given(sizes):
        after = np.array(integers(sizes))
        factors = np.divide(after, before, out=np.ones_like(before), where=before > 0, dtype=np.float32)
        if policy != "stretch":
            factors[:] = factors.min() if policy == "not_larger" else factors.max()
            after = np.floor(factors * before + 0.5)
    else:
        assert scales is not None
        factors = np.array(scales.tolist(), np.float32)
        after = np.floor(factors * before)
    bounds = np.array(roi.tolist() if is_given(roi) else [0] * len(chosen) + [1] * len(chosen), np.float32)
    rows = zip(chosen, after, factors, *bounds.reshape(2, -1), strict=True)
    every = [_Axis(index, x.shape[index], int(size), scale, start, end) for index, size, scale, start, end in rows]
    if all(axis.resized == axis.size for axis in every) and not is_given(roi):
        return []
    return [axis for axis in every if (axis.scale, axis.start, axis.end) != (1, 0, 1)]


def _shape(x: Tensor, changed: Iterable[_Axis]) -> list[int]:
    resized = {axis.index: axis.resized for axis in changed}
    return [resized.get(index, size) for index, size in enumerate(x.shape)]


def _torch_can_interpolate(x: Tensor, changed: list[_Axis], mode: str, transformation: str) -> bool:
    if (mode, x.ndim) not in _TORCH_MODES or not x.numel() or any(a.index < 2 or a.resized < 2 for a in changed):
        return False
    exact = all(axis.scale == np.float32(axis.resized / axis.size) for axis in changed)
    return transformation == "align_corners" or (exact and "half_pixel" in transformation)


def _rounded(sources: np.ndarray, rounding: str) -> np.ndarray:
    if rounding == "round_prefer_floor":
        return np.ceil(sources - 0.5)
    if rounding == "round_prefer_ceil":
        return np.floor(sources + 0.5)
    return np.floor(sources) if rounding == "floor" else np.ceil(sources)


def _pick(x: Tensor, nearest: dict[_Axis, np.ndarray]) -> Tensor:
    picks = {axis: sources.clip(0, axis.size - 1).astype(np.int64) for axis, sources in nearest.items()}
    if x.ndim == 4 and x.is_floating_point() and all(_only_repeats(axis, picks[axis]) for axis in picks):
        return F.interpolate(x, _shape(x, picks)[2:], mode="nearest-exact") if picks else x
    for axis, indices in picks.items():
        x = x.index_select(axis.index, torch.from_numpy(indices).to(x.device))
    return x


def _only_repeats(axis: _Axis, indices: np.ndarray) -> bool:
    repeats = max(axis.resized // axis.size, 1)
    return axis.index >= 2 and np.array_equal(indices, np.arange(axis.size).repeat(repeats))


def _filter(sources: np.ndarray, stretch: float, mode: str, a: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the input positions that each output element blends, and their weights: a row for each tap."""
    reach = math.ceil(stretch * (1 if mode == "linear" else 2))
    taps = np.floor(sources).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - sources) / stretch
    if mode == "linear":
        return taps, np.maximum(1 - distance, 0)
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
    return taps, np.select([distance <= 1, distance < 2], [near, far])


def _blend(x: Tensor, axis: _Axis, taps: np.ndarray, weights: np.ndarray) -> Tensor:
    totals = weights.sum(0)
    shares = torch.from_numpy(weights / np.where(totals == 0, 1, totals)).to(x.dtype).to(x.device)
    indices = torch.from_numpy(taps.clip(0, axis.size - 1)).to(x.device)
    y = x.new_zeros(())
    for tap, share in zip(indices, shares, strict=True):
        y = torch.addcmul(y, x.index_select(axis.index, tap), along(share, axis.index, x.ndim))
    return y
