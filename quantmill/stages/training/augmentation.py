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


def holds_masks(inputs: Mapping[str, Any]) -> bool:
    """An additive attention mask has the shape of grey images, and mirrored it may mask a whole row."""
    arrays = (array for array in inputs.values() if isinstance(array, np.ndarray) and array.dtype.kind == "f")
    return not all(is_unmasked(torch.tensor(array)).all() for array in arrays if array.ndim == 4)


def draw_warps(inputs: Mapping[str, Any], seed: int, step: int, shard: Shard = WHOLE_BATCH) -> torch.Tensor | None:
    """Return a random affine map for each image, which mirrors, zooms and shifts it. None if no input holds images."""
    images = [value for value in inputs.values() if _channels_first(value)]
    if not images:
        return None
    random, count = np.random.RandomState([seed, step, 1]), max(map(len, images)) * shard.count
    sizes = 1 + random.uniform(-_MAX_ZOOM, _MAX_ZOOM, (count, 2))
    maps = np.zeros((count, 2, 3), np.float32)
    maps[:, 0, 0], maps[:, 1, 1] = sizes[:, 0] * random.choice([-1, 1], count), sizes[:, 1]
    maps[:, :, 2] = random.uniform(-_MAX_ZOOM, _MAX_ZOOM, (count, 2))
    return torch.from_numpy(np.split(maps, shard.count)[shard.index]).to(images[0].device, non_blocking=True)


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
    images = value.permute(order).float()
    grid = functional.affine_grid(warps[: len(images)], list(images.shape), align_corners=False)
    moved = functional.grid_sample(images, grid, "nearest", "reflection", align_corners=False)
    return moved.to(value.dtype, memory_format=torch.channels_last).movedim((0, 1, 2, 3), order)
