"""How much the difference between two scores owes to the choice of samples."""

from collections.abc import Iterator

import numpy as np

from quantmill.metrics.scorer import Scorer

_REPLICATES = 1000
_DRAWS_AT_ONCE = 1 << 20


def score_changes(before: Scorer, after: Scorer) -> np.ndarray | None:
    """Return paired bootstrap replicates of `after`'s score less `before`'s, which must have seen the same batches.

    The result is the same at every call. It is None for a score that is not kept by sample, or with just one.
    """
    units = before.units
    if units < 2 or after.units != units:
        return None
    return np.concatenate([after.resampled(times) - before.resampled(times) for times in resamplings(units)])


def resamplings(units: int) -> Iterator[np.ndarray]:
    """Yield the replicates in parts. Each row says how often each unit counts."""
    random, rows = np.random.default_rng(0), max(_DRAWS_AT_ONCE // units, 1)
    for start in range(0, _REPLICATES, rows):
        drawn = random.integers(units, size=(min(rows, _REPLICATES - start), units))
        yield np.stack([np.bincount(row, minlength=units) for row in drawn]).astype(np.float64)
