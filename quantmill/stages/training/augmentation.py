"""Image augmentation. The teacher sees the same augmented batch, so none can make a target wrong."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from quantmill.stages.sqnr import is_unmasked
from quantmill.stages.training.losses import WHOLE_BATCH, Shard

_CHANNEL_COUNTS = 1, 3, 4
_MIN_SIDE = 8
_MAX_ZOOM = 0.15
# Of the strong form.
_MIN_CROP, _MAX_ANGLE = 0.6, 0.25  # A share of the side; radians.
_MAX_MIX, _GAIN_SPREAD, _SHIFT_SPREAD = 0.5, 0.15, 0.2


def holds_masks(inputs: Mapping[str, Any]) -> bool:
    """An additive attention mask has the shape of grey images, and mirrored it may mask a whole row."""
    arrays = (array for array in inputs.values() if isinstance(array, np.ndarray) and array.dtype.kind == "f")
    return not all(is_unmasked(torch.tensor(array)).all() for array in arrays if array.ndim == 4)


def draw_warps(
    inputs: Mapping[str, Any], seed: int, step: int, shard: Shard = WHOLE_BATCH, is_strong: bool = False
) -> torch.Tensor | None:
    """Return a random affine map for each image, which mirrors, zooms and shifts it. None if no input holds images.

    The strong form also crops and turns. Its further columns hold a gain (row 0) and a shift (row 1) for each channel,
    and last the share of the neighbouring image that is mixed in.
    """
    images = [value for value in inputs.values() if _channels_first(value)]
    if not images:
        return None
    random, count = np.random.RandomState([seed, step, 1]), max(map(len, images)) * shard.count
    sizes = 1 + random.uniform(-_MAX_ZOOM, _MAX_ZOOM, (count, 2))
    maps = np.zeros((count, 2, 3), np.float32)
    maps[:, 0, 0], maps[:, 1, 1] = sizes[:, 0] * random.choice([-1, 1], count), sizes[:, 1]
    maps[:, :, 2] = random.uniform(-_MAX_ZOOM, _MAX_ZOOM, (count, 2))
    maps = _strengthened(maps, random) if is_strong else maps
    return torch.from_numpy(np.split(maps, shard.count)[shard.index]).to(images[0].device, non_blocking=True)


def _strengthened(maps: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    count, channels = len(maps), max(_CHANNEL_COUNTS)
    crops, angles = random.uniform(_MIN_CROP, 1.1, count), random.uniform(-_MAX_ANGLE, _MAX_ANGLE, count)
    turns = np.stack([np.cos(angles), -np.sin(angles), np.sin(angles), np.cos(angles)], 1).reshape(count, 2, 2)
    linear = crops[:, None, None] * turns @ maps[:, :, :2]
    shifts = maps[:, :, 2:] + random.uniform(-1, 1, (count, 2, 1)) * (1 - crops).clip(min=0)[:, None, None]
    colours = random.normal(size=(count, 2, 1)) + random.normal(size=(count, 2, channels)) / 2
    gains, offsets = np.exp(_GAIN_SPREAD * colours[:, :1]), _SHIFT_SPREAD * colours[:, 1:]
    mixes = random.uniform(-_MAX_MIX / 2, _MAX_MIX, (count, 1, 1)).clip(min=0).repeat(2, 1)
    return np.concatenate([linear, shifts, np.concatenate([gains, offsets], 1), mixes], 2).astype(np.float32)


def warped(inputs: dict[str, Any], warps: torch.Tensor | None) -> dict[str, Any]:
    """Warp each input that has the shape of a batch of images. All get the same maps, so pairs stay aligned."""
    return inputs if warps is None else {name: _warped(value, warps) for name, value in inputs.items()}


def _channels_first(value: Any) -> tuple[int, ...] | None:
    """Return the permutation that makes it NCHW, if it holds images."""
    if not isinstance(value, torch.Tensor) or value.ndim != 4:
        return None
    for order in ((0, 1, 2, 3), (0, 3, 1, 2)) if value.is_floating_point() or value.dtype == torch.uint8 else ():
        _, channels, *sides = (value.shape[axis] for axis in order)
        if channels in _CHANNEL_COUNTS and min(sides) >= _MIN_SIDE:
            return order
    return None


def _warped(value: Any, warps: torch.Tensor) -> Any:
    """Taking the nearest pixel keeps edges as sharp as real ones."""
    if (order := _channels_first(value)) is None:
        return value
    images, warps = value.permute(order).float(), warps[: len(value)]
    grid = functional.affine_grid(warps[:, :, :3], list(images.shape), align_corners=False)
    is_strong = warps.shape[2] > 3
    # Enlarged and turned, nearest pixels would make blocks and steps.
    moved = functional.grid_sample(
        images, grid, "bilinear" if is_strong else "nearest", "reflection", align_corners=False
    )
    if is_strong:
        moved = _recoloured(moved, warps[:, :, 3:, None, None])
        moved = moved if value.is_floating_point() else moved.clamp(0, 255)
    return moved.to(value.dtype, memory_format=torch.channels_last).movedim((0, 1, 2, 3), order)


def _recoloured(images: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """Mixup (Zhang et al. 2018) within pairs, at the contrast of one image, and then a change of colour."""
    spread, mean = torch.std_mean(images, (1, 2, 3), keepdim=True)
    centred, share, paired = images - mean, draws[:, 0, -1:], len(images) // 2 * 2
    others = torch.cat([centred[:paired].unflatten(0, (-1, 2)).flip(1).flatten(0, 1), centred[paired:]])
    mixed = centred.lerp(others, share) * (share**2 + (1 - share) ** 2).rsqrt()
    gains, offsets = draws[:, :, : images.shape[1]].unbind(1)
    return mean + mixed * gains + offsets * spread
