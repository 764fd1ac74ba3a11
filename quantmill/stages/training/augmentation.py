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


def augmented(inputs: dict[str, Any], seed: int, step: int, shard: Shard = WHOLE_BATCH) -> dict[str, Any]:
    """Augment each input that has the shape of a batch of images. All get the same draws, so pairs stay aligned."""
    return {name: _augmented(value, np.random.RandomState([seed, step, 1]), shard) for name, value in inputs.items()}


def _augmented(value: Any, random: np.random.RandomState, shard: Shard) -> Any:
    if not isinstance(value, torch.Tensor) or value.ndim != 4:
        return value
    if not (value.is_floating_point() or value.dtype == torch.uint8):
        return value
    for order, back in (((0, 1, 2, 3), (0, 1, 2, 3)), ((0, 3, 1, 2), (0, 2, 3, 1))):
        images = value.permute(order)
        if images.shape[1] in _CHANNEL_COUNTS and min(images.shape[2:]) >= _MIN_SIDE:
            return _augmented_images(images.float(), random, shard).to(value.dtype).permute(back)
    return value


def _augmented_images(images: torch.Tensor, random: np.random.RandomState, shard: Shard) -> torch.Tensor:
    """Mirror, zoom and shift each image. Taking the nearest pixel keeps edges as sharp as real ones."""
    count = len(images) * shard.count
    sizes = 1 + random.uniform(-_MAX_ZOOM, _MAX_ZOOM, (count, 2))
    maps = np.zeros((count, 2, 3), np.float32)
    maps[:, 0, 0], maps[:, 1, 1] = sizes[:, 0] * random.choice([-1, 1], count), sizes[:, 1]
    maps[:, :, 2] = random.uniform(-_MAX_ZOOM, _MAX_ZOOM, (count, 2))
    placed = torch.from_numpy(np.split(maps, shard.count)[shard.index]).to(images.device, non_blocking=True)
    grid = functional.affine_grid(placed, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, "nearest", "reflection", align_corners=False)
