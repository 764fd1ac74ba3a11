"""Batches on disk, one .npz each, which every tool reads."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

Feed = dict[str, np.ndarray]
LABELS = "labels"


def load(path: str | Path) -> Feed:
    with np.load(path) as arrays:
        return dict(arrays)


def batches(folder: str | Path) -> Iterator[Feed]:
    return map(load, sorted(Path(folder).glob("*.npz")))


def calibration_feeds(samples: str | Path, batch_size: int) -> list[Feed]:
    """Return the batches of a folder, or those cut from one .npz."""
    if Path(samples).is_dir():
        return list(batches(samples))
    arrays = load(samples)
    starts = range(0, len(next(iter(arrays.values()))), batch_size)
    return [{name: array[start : start + batch_size] for name, array in arrays.items()} for start in starts]
